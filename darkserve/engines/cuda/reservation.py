"""Device memory that has the same address each time it is taken, so that graphs built against it stay good."""

import weakref

from cuda.bindings import driver as cu
from cupy.cuda import Device, driver

from darkserve.engines.cuda.driver import Buffer, require_free
from darkserve.engines.cuda.libcuda import attribute, call
from darkserve.graph.fused import round_up


class Reservation:
    """A range of addresses. On a device with no virtual memory it holds none, and each buffer lies where it may."""

    def __init__(self, device: int, size: int) -> None:
        self.device, self.size, self.address = device, size, 0
        self.properties, self.access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        self.properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self.access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self.properties.location, self.access.location:
            location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device
        if attribute(device, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
            least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            self.size = round_up(size, call("cuMemGetAllocationGranularity", self.properties, least))
            self.address = int(call("cuMemAddressReserve", self.size, 0, 0, 0))
            weakref.finalize(self, cu.cuMemAddressFree, self.address, self.size).atexit = False

    def take(self) -> "Mapping | Buffer":
        """Only one may be alive at a time."""
        return Mapping(self) if self.address else Buffer(self.size)


class Mapping:
    """Memory behind a reservation's addresses. Like a `Buffer`, it is freed with the last reference to it."""

    def __init__(self, place: Reservation) -> None:
        self.address, self.size = place.address, place.size
        require_free(self.size)
        handle = call("cuMemCreate", self.size, place.properties, 0)
        try:
            call("cuMemMap", self.address, self.size, 0, handle, 0)
        finally:
            cu.cuMemRelease(handle)  # the mapping now holds the memory
        unmap = weakref.finalize(self, _unmap, place)
        unmap.atexit = False
        try:
            call("cuMemSetAccess", self.address, self.size, [place.access], 1)
        except driver.CUDADriverError:
            unmap()  # at once: the traceback would keep the addresses taken while the caller tries again
            raise


def _unmap(place: Reservation) -> None:
    with Device(place.device):  # the last reference may go in any thread
        cu.cuMemUnmap(place.address, place.size)
