// A libcuda.so.1 that launches nothing, so that Triton's real driver, compiler and launcher run without a card.
long stub_launches;
void* stub_stream;  // of the last launch
int stub_capability = 8;
long* stub_busy;  // the simulated device's flag
static int context;

#define DOES_NOTHING(name) int name() { return 0; }
DOES_NOTHING(cuInit) DOES_NOTHING(cuCtxSetCurrent) DOES_NOTHING(cuCtxGetLimit) DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuFuncSetAttribute) DOES_NOTHING(cuFuncSetCacheConfig) DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuGetErrorString) DOES_NOTHING(cuPointerGetAttribute) DOES_NOTHING(cuPointerGetAttributes)
DOES_NOTHING(cuStreamIsCapturing) DOES_NOTHING(cuModuleGetFunction)

int cuDeviceGetCount(int* count) { return *count = 8, 0; }
int cuDriverGetVersion(int* version) { return *version = 12060, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, 0; }
int cuCtxGetCurrent(void** found) { return *found = &context, 0; }
int cuDevicePrimaryCtxRetain(void** found, int device) { return *found = &context, 0; }
int cuModuleLoadData(void** module, void* image) { return *module = &context, 0; }

enum { MAX_THREADS_PER_BLOCK = 0, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, SHARED_BYTES = 163 << 10 };
int cuFuncGetAttribute(int* value, int which, void* function) {
  return *value = which == MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}
int cuDeviceGetAttribute(int* value, int which, int device) {
  return *value = which == CAPABILITY_MAJOR ? stub_capability : which == CAPABILITY_MINOR ? 0 : SHARED_BYTES, 0;
}

struct Launch {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
};
int cuLaunchKernelEx(struct Launch* launch) { return ++stub_launches, *stub_busy = 1, stub_stream = launch->stream, 0; }
