"""From pixels to results, for every entrance: requests, the scheduler, the executor and the runner."""
