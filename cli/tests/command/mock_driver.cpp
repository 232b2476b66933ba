// A libcuda for the cards that MOCK_GPUS lists, such as "86,120". It runs no kernel, but refuses
// what such a card would, and reports each load and launch on standard error.
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

namespace {

enum Status { OK = 0, INVALID_VALUE = 1, NO_BINARY_FOR_GPU = 209, NOT_SUPPORTED = 801 };
enum Attribute { SM_COUNT = 16, MAJOR = 75, MINOR = 76, SHARED_PER_SM = 81, SHARED_PER_BLOCK = 97 };
constexpr int MAX_DYNAMIC_SHARED_BYTES = 8;

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

std::vector<int> cards = [] {
  std::vector<int> listed;
  std::istringstream list(getenv("MOCK_GPUS"));
  for (std::string card; getline(list, card, ',');) listed.push_back(stoi(card));
  return listed;
}();
// With MOCK_SHY set, it answers no question that it need not.
const bool is_shy = getenv("MOCK_SHY");
thread_local std::vector<int*> contexts;

int current() { return *contexts.back(); }
int shared_bytes_per_sm(int card) { return (card == 80 || card == 87 ? 164 : card >= 90 && card < 120 ? 228 : 100) << 10; }

template <class T, class Value>
Status answer(T* place, Value value) { return *place = T(value), OK; }

}  // namespace

#define SUCCEEDS(name) Status name() { return OK; }
#define COPIES(name) Status name(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), OK; }

extern "C" {

SUCCEEDS(cuInit) SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamCreate) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuEventCreate) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventDestroy_v2)
COPIES(cuMemcpyHtoDAsync_v2) COPIES(cuMemcpyDtoHAsync_v2) COPIES(cuMemcpyDtoDAsync_v2)

Status cuGetErrorName(int, const char** name) { return answer(name, "MOCK"); }
Status cuGetErrorString(int, const char** text) { return answer(text, "refused"); }
Status cuDriverGetVersion(int* version) { return answer(version, atoi(getenv("MOCK_CUDA") ?: "13000")); }
Status cuDeviceGetCount(int* count) { return answer(count, cards.size()); }
Status cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
Status cuDeviceGetName(char* name) { return is_shy ? NOT_SUPPORTED : (strcpy(name, "Mock"), OK); }
Status cuDevicePrimaryCtxRetain(int** context, int device) { return answer(context, &cards[device]); }
Status cuCtxPushCurrent_v2(int* context) { return contexts.push_back(context), OK; }
Status cuCtxPopCurrent_v2() { return contexts.pop_back(), OK; }
Status cuMemAlloc_v2(void** memory, size_t bytes) { return answer(memory, aligned_alloc(256, (bytes + 255) & ~255)); }
Status cuMemFree_v2(void* memory) { return free(memory), OK; }
Status cuMemsetD8Async(void* memory, unsigned char value, size_t bytes) { return memset(memory, value, bytes), OK; }
Status cuStreamIsCapturing(void*, int* status) { return answer(status, 0); }
Status cuStreamBeginCapture_v2() { return NOT_SUPPORTED; }
Status cuModuleGetFunction(void** function, void* module) { return answer(function, module); }

Status cuDeviceGetAttribute(int* value, Attribute attribute, int device) {
  const int card = cards[device];
  if (attribute == SM_COUNT) return answer(value, atoi(getenv("MOCK_SMS") ?: "40"));
  if (attribute == MAJOR) return answer(value, card / 10);
  if (attribute == MINOR) return answer(value, card % 10);
  if (attribute == SHARED_PER_SM && !is_shy) return answer(value, shared_bytes_per_sm(card));
  if (attribute == SHARED_PER_BLOCK && !is_shy) return answer(value, shared_bytes_per_sm(card) - 1024);
  return INVALID_VALUE;
}

// A module's handle is the context that it was loaded in.
Status cuModuleLoadData(int** module, const char* image) {
  const bool is_cubin = strncmp(image, ELFMAG, SELFMAG) == 0;
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
  const int code = is_cubin ? header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xFF
                            : atoi(strstr(image, ".target sm_") + strlen(".target sm_"));
  fprintf(stderr, "mock %d loads %s %d\n", current(), is_cubin ? "cubin" : "ptx", code);
  if (code > current() || (is_cubin && code / 10 != current() / 10)) return NO_BINARY_FOR_GPU;
  return answer(module, contexts.back());
}

Status cuFuncSetAttribute(void*, int attribute, int value) {
  return attribute == MAX_DYNAMIC_SHARED_BYTES && value > shared_bytes_per_sm(current()) - 1024 ? INVALID_VALUE : OK;
}

Status cuLaunchKernelEx(const LaunchConfig* config, int* function) {
  const bool overlaps = config->attribute_count > 0;
  fprintf(stderr, "mock %d launches %s, %u blocks of %u\n", current(), overlaps ? "early" : "in order",
          config->grid[0], config->block[0]);
  return function != contexts.back() || (overlaps && current() < 90) ? INVALID_VALUE : OK;
}

}
