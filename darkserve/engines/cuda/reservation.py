"""Device memory that has the same address each time it is taken, so that graphs captured against it stay good."""

import weakref
from ctypes import Structure, byref, c_int, c_size_t, c_uint64, c_void_p

from cupy.cuda import Device, driver

from darkserve.engines.cuda.driver import Buffer
from darkserve.engines.cuda.libcuda import library
from darkserve.graph.fused import round_up

HAS_VIRTUAL_MEMORY = 102  # a device attribute
NOT_MIGRATING, ON_DEVICE, READ_AND_WRITE, LEAST_GRANULARITY = 1, 1, 3, 0
NO_FLAGS = c_uint64(0)


class _Properties(Structure):
    _fields_ = (
        ("kind", c_int),
        ("handle_kinds", c_int),
        ("location", c_int * 2),
        ("windows_data", c_void_p),
        ("flags", c_uint64),
    )


class _Access(Structure):
    _fields_ = (("location", c_int * 2), ("flags", c_int))


def _call(function: str, *arguments: object) -> None:
    driver.check_status(getattr(library(), function)(*arguments))


class Reservation:
    """A range of addresses. On a device with no virtual memory it holds none, and each buffer lies where it may."""

    def __init__(self, device: int, size: int) -> None:
        self.device, self.size, self.address = device, size, 0
        self.properties = _Properties(NOT_MIGRATING, 0, (ON_DEVICE, device))
        supported, granularity, address = c_int(), c_size_t(), c_uint64()
        _call("cuDeviceGetAttribute", byref(supported), HAS_VIRTUAL_MEMORY, device)
        if supported:
            _call("cuMemGetAllocationGranularity", byref(granularity), byref(self.properties), LEAST_GRANULARITY)
            self.size = round_up(size, granularity.value)
            _call("cuMemAddressReserve", byref(address), c_size_t(self.size), c_size_t(0), c_uint64(0), NO_FLAGS)
            self.address = address.value
            weakref.finalize(self, library().cuMemAddressFree, address, c_size_t(self.size)).atexit = False

    def take(self) -> "Mapping | Buffer":
        """Only one may be alive at a time."""
        return Mapping(self) if self.address else Buffer(self.size)


class Mapping:
    """Memory behind a reservation's addresses. Like a `Buffer`, it is freed with the last reference to it."""

    def __init__(self, place: Reservation) -> None:
        self.address, self.size = place.address, place.size
        handle, address, size = c_uint64(), c_uint64(self.address), c_size_t(self.size)
        _call("cuMemCreate", byref(handle), size, byref(place.properties), NO_FLAGS)
        try:
            _call("cuMemMap", address, size, c_size_t(0), handle, NO_FLAGS)
        finally:
            library().cuMemRelease(handle)  # the mapping now holds the memory
        unmap = weakref.finalize(self, _unmap, place)
        unmap.atexit = False
        try:
            _call(
                "cuMemSetAccess", address, size, byref(_Access((ON_DEVICE, place.device), READ_AND_WRITE)), c_size_t(1)
            )
        except driver.CUDADriverError:
            unmap()  # at once: the traceback would keep the addresses taken while the caller tries again
            raise


def _unmap(place: Reservation) -> None:
    with Device(place.device):  # the last reference may go in any thread
        library().cuMemUnmap(c_uint64(place.address), c_size_t(place.size))
