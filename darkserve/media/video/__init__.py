"""Video files and cameras. All but `addresses` and `status` need PyAV, which is an extra."""
