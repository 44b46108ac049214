// The part of libcuda that te-ops uses, for two emulated GPUs. NVIDIA's header checks the types.
//
// Work is done at once. The calls that wait or copy are for tuning's worker alone. They count as
// activity, so a test sees it if a kernel's call relies on one.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "memory.h"
#include "threads.h"

struct CUctx_st {
  int device, major, minor;
};

struct CUfunc_st {
  CUcontext context;
  std::string name;
  emulator::Kernel entry;
  int max_threads;
};

struct CUmod_st {
  CUcontext context;
  void* library;
  std::map<std::string, CUfunc_st> functions;
};

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};

namespace {

// Stands for a cubin. A shared library of `size` bytes follows it.
struct Image {
  char magic[8];
  uint32_t architecture, size;
};

CUctx_st contexts[] = {{0, 9, 0}, {1, 8, 0}};
constexpr int kDevices = std::size(contexts);

bool initialised;
thread_local std::vector<CUcontext> context_stack;
thread_local std::string last_error;
std::string activity;
// Python calls from several threads. It may free an array from any of them at any time.
std::mutex mutex;

CUcontext current() { return context_stack.empty() ? nullptr : context_stack.back(); }

CUresult fail(CUresult result, const std::string& why) {
  last_error = why;
  return result;
}

CUresult no_context() { return fail(CUDA_ERROR_INVALID_CONTEXT, "no context is current"); }

void note(const std::string& what, CUstream stream) {
  activity += what + " " + std::to_string(current()->device) + " " +
              std::to_string(uintptr_t(stream)) + "\n";
}

void* open_library(const void* content, size_t size) {
  static int count;  // dlopen takes a path that it has seen for the same library.
  const char* folder = getenv("TMPDIR");
  std::string path = std::string(folder ? folder : "/tmp") + "/emulated-" +
                     std::to_string(count++) + "-XXXXXX";
  int file = mkstemp(path.data());
  bool written = write(file, content, size) == ssize_t(size);
  close(file);
  void* library = written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  unlink(path.c_str());
  return library;
}

bool fits(dim3 size, dim3 limit) {
  return size.x && size.y && size.z && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned) {
  initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  *name = result == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : "CUDA_ERROR_EMULATED";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = last_error.c_str();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!initialised) return fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
  if (ordinal < 0 || ordinal >= kDevices) return fail(CUDA_ERROR_INVALID_DEVICE, "no such device");
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  snprintf(name, size, "Emulated GPU %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
    *value = contexts[device].major;
  } else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) {
    *value = contexts[device].minor;
  } else if (attribute == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE) {
    *value = 4096;
  } else {
    return fail(CUDA_ERROR_NOT_SUPPORTED, "that attribute is not emulated");
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (!current()) return no_context();
  *device = current()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!current()) return no_context();
  if (context) *context = current();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* data) {
  std::lock_guard lock(mutex);
  if (!current()) return no_context();
  const Image* image = static_cast<const Image*>(data);
  if (memcmp(image->magic, "emulated", 8)) return fail(CUDA_ERROR_INVALID_IMAGE, "not an image");
  int major = image->architecture / 10, minor = image->architecture % 10;
  if (major != current()->major || minor > current()->minor) {
    return fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "the image is for another architecture");
  }
  void* library = open_library(image + 1, image->size);
  if (!library) return fail(CUDA_ERROR_INVALID_IMAGE, dlerror() ?: "cannot write the library");
  *module = new CUmod_st{current(), library, {}};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  std::string kernel = name;
  void* entry = dlsym(module->library, (kernel + "_entry").c_str());
  if (!entry) return fail(CUDA_ERROR_NOT_FOUND, "there is no kernel " + kernel);
  int max_threads = *static_cast<int*>(dlsym(module->library, (kernel + "_max_threads").c_str()));
  *function = &(module->functions[kernel] = {module->context, kernel, emulator::Kernel(entry),
                                             max_threads});
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned dynamic_shared_bytes, CUstream stream, void** parameters,
                        void** extra) {
  std::lock_guard lock(mutex);
  if (current() != function->context) {
    return fail(CUDA_ERROR_INVALID_HANDLE, "the function's context is not current");
  }
  dim3 grid(grid_x, grid_y, grid_z), block(block_x, block_y, block_z);
  if (!fits(grid, {INT32_MAX, 65535, 65535}) || !fits(block, {1024, 1024, 64}) ||
      int(block.x * block.y * block.z) > function->max_threads) {
    return fail(CUDA_ERROR_INVALID_VALUE, "invalid launch configuration");
  }
  if (dynamic_shared_bytes || extra) return fail(CUDA_ERROR_NOT_SUPPORTED, "not emulated");
  note("launch", stream);
  emulator::use_device(current()->device);
  std::string fault = emulator::run_grid(function->entry, parameters, grid, block);
  if (fault.empty()) return CUDA_SUCCESS;
  return fail(CUDA_ERROR_LAUNCH_FAILED, fault + " of " + function->name);
}

// Launches never overlap here, so leave to start early changes nothing.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  for (unsigned i = 0; i < config->numAttrs; i++) {
    const CUlaunchAttribute& attribute = config->attrs[i];
    if (attribute.id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION ||
        attribute.value.programmaticStreamSerializationAllowed != 1 ||
        function->context->major < 9) {
      return fail(CUDA_ERROR_NOT_SUPPORTED, "that launch attribute is not emulated");
    }
  }
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, parameters, extra);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned word, size_t count, CUstream stream) {
  std::lock_guard lock(mutex);
  if (!current()) return no_context();
  unsigned* words = reinterpret_cast<unsigned*>(address);
  if (address % sizeof word || !emulator::mark_written(words, count * sizeof word)) {
    return fail(CUDA_ERROR_INVALID_VALUE, "a memset is misaligned or out of bounds");
  }
  note("memset", stream);
  std::fill_n(words, count, word);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  std::lock_guard lock(mutex);
  if (!current()) return no_context();
  if (!size) return fail(CUDA_ERROR_INVALID_VALUE, "an allocation is empty");
  *address = CUdeviceptr(emulator::allocate(size, 256, current()->device));
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  std::lock_guard lock(mutex);
  emulator::release(reinterpret_cast<void*>(address));
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t size) {
  std::lock_guard lock(mutex);
  if (!current()) return no_context();
  if (size && !emulator::mark_written(reinterpret_cast<void*>(target), size)) {
    return fail(CUDA_ERROR_INVALID_VALUE, "a copy is out of bounds");
  }
  note("copy", nullptr);
  memcpy(reinterpret_cast<void*>(target), source, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t size) {
  std::lock_guard lock(mutex);
  if (!current()) return no_context();
  if (size && !emulator::is_written(reinterpret_cast<void*>(source), size)) {
    return fail(CUDA_ERROR_INVALID_VALUE, "a copy is out of bounds or uninitialised");
  }
  note("copy", nullptr);
  memcpy(target, reinterpret_cast<void*>(source), size);
  return CUDA_SUCCESS;
}

// Events read the host's clock, which times the emulator and says nothing about a GPU.

CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream) {
  event->time = std::chrono::steady_clock::now();
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent) {
  std::lock_guard lock(mutex);
  if (!current()) return no_context();
  note("wait", nullptr);
  return CUDA_SUCCESS;
}

// CUDA 13's header renames this one. Drivers keep the old name, which every version has.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return CUDA_SUCCESS;
}

// The rest is for tests, which reach device memory as the host's own.

void* emulator_allocate(size_t size, size_t alignment, int device) {
  std::lock_guard lock(mutex);
  return emulator::allocate(size, alignment, device);
}

void emulator_release(void* address) {
  std::lock_guard lock(mutex);
  emulator::release(address);
}

bool emulator_mark_written(void* address, size_t size) {
  std::lock_guard lock(mutex);
  return emulator::mark_written(address, size);
}

bool emulator_is_written(void* address, size_t size) {
  std::lock_guard lock(mutex);
  return emulator::is_written(address, size);
}

void emulator_trust_host_memory(bool trusted) {
  std::lock_guard lock(mutex);
  emulator::trust_host_memory(trusted);
}

// A line of "what device stream" for each launch and memset since the last call.
const char* emulator_take_activity() {
  std::lock_guard lock(mutex);
  static std::string taken;
  taken = std::move(activity);
  activity.clear();
  return taken.c_str();
}

}  // extern "C"
