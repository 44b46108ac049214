// Global and shared memory, with a record of how each byte has been used.
#pragma once
#include "device.h"

namespace emulator {

void* allocate(size_t size, size_t alignment, int device);
void release(void* address);

// Kernels may use only this device's memory.
void use_device(int device);

// Lets kernels use memory that is not the device's, such as that of PyTorch's CPU tensors.
void trust_host_memory(bool trusted);

// For writes that do not come from a kernel. False unless the bytes lie in one allocation.
bool mark_written(const void* address, size_t size);

bool is_written(const void* address, size_t size);

void discard_shared_variables();

}  // namespace emulator
