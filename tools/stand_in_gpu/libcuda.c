// As much of the CUDA driver as Triton's launcher calls. Every call succeeds, and a launch is only written down.
#include <stdint.h>
#include <string.h>

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type* result) { *result = (type)(value); return 0; }

SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
GIVES(cuCtxGetCurrent, void*, 1) GIVES(cuDevicePrimaryCtxRetain, void*, 1)
GIVES(cuModuleLoadData, void*, 1) GIVES(cuModuleGetFunction, void*, 1)
GIVES(cuCtxGetDevice, int, 0) GIVES(cuDeviceGet, int, 0) GIVES(cuCtxGetLimit, size_t, 0)
GIVES(cuDriverGetVersion, int, 13000) GIVES(cuFuncGetAttribute, int, 1024)
GIVES(cuDeviceGetAttribute, int, 227 * 1024)  // the one that matters is the size of shared memory

int cuGetErrorString(int error, const char** text) { *text = "the stand-in driver"; return 0; }
int cuPointerGetAttribute(uint64_t* result, int attribute, uint64_t pointer) { *result = pointer; return 0; }
int cuStreamIsCapturing(void* stream, int* status) { *status = 0; return 0; }

// The last launch: its programs, and the low 32 bits of its first `logged_parameters` parameters.
int launches, programs, logged_parameters;
uint32_t parameters[64];

int cuLaunchKernelEx(const unsigned* config, void* function, void** given, void** extra) {
  ++launches;
  programs = config[0];
  for (int i = 0; i < logged_parameters; ++i) memcpy(&parameters[i], given[i], 4);
  return 0;
}
