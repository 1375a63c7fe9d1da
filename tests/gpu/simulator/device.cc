// A TensorFlow plugin that adds devices of type GPU. All their work is done as it is queued.
//
// SIMULATED_GPUS says how many there are, and SIMULATED_GPU_MIB how much memory each has.

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "memory.h"
#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

namespace {

constexpr size_t kArenaBytes = size_t{64} << 30;
constexpr size_t kPageBytes = 2 << 20;

std::mutex lock;  // Of all that follows.
char* arena;
size_t handed_out;  // Addresses are never used again, so a stale pointer finds no other tensor.
int accesses;
std::map<int, uint64_t> used;  // By the device's ordinal.

long Setting(const char* name, long usual) {
  const char* text = getenv(name);
  return text ? atol(text) : usual;
}

uint64_t Capacity() { return Setting("SIMULATED_GPU_MIB", 4096) << 20; }

void Protect() { mprotect(arena, handed_out, accesses ? PROT_READ | PROT_WRITE : PROT_NONE); }

void Allocate(const SP_Device* device, uint64_t size, int64_t, SP_DeviceMemoryBase* memory) {
  std::lock_guard guard(lock);
  *memory = {SP_DEVICE_MEMORY_BASE_STRUCT_SIZE};
  if (used[device->ordinal] + size > Capacity() || handed_out + size > kArenaBytes) return;
  used[device->ordinal] += memory->size = size;
  memory->opaque = arena + handed_out;
  handed_out += (size + kPageBytes - 1) / kPageBytes * kPageBytes;
  Protect();
}

void Free(const SP_Device* device, SP_DeviceMemoryBase* memory) {
  std::lock_guard guard(lock);
  used[device->ordinal] -= memory->size;
  madvise(memory->opaque, memory->size, MADV_DONTNEED);
}

TF_Bool Usage(const SP_Device* device, int64_t* free, int64_t* total) {
  std::lock_guard guard(lock);
  *total = Capacity();
  *free = *total - used[device->ordinal];
  return true;
}

void* Bytes(void* host) { return host; }
const void* Bytes(const void* host) { return host; }
void* Bytes(const SP_DeviceMemoryBase* memory) { return memory->opaque; }
void* Bytes(SP_DeviceMemoryBase* memory) { return memory->opaque; }

// Each of these converts to any of the plugin interface's functions of its kind.
constexpr auto kIgnore = [](auto...) {};
constexpr auto kMakeHandle = [](const SP_Device*, auto** handle, TF_Status*) {
  *handle = static_cast<std::remove_reference_t<decltype(*handle)>>(malloc(1));
};
constexpr auto kFreeHandle = [](const SP_Device*, auto* handle) { free(handle); };
constexpr auto kCopy = [](const SP_Device*, auto* to, auto* from, uint64_t size, TF_Status*) {
  Access access;
  memcpy(Bytes(to), Bytes(from), size);
};
constexpr auto kQueueCopy = [](const SP_Device* device, SP_Stream, auto* to, auto* from,
                               uint64_t size, TF_Status* status) {
  kCopy(device, to, from, size, status);
};
constexpr auto kFill = [](const SP_Device*, SP_Stream, SP_DeviceMemoryBase* to, auto pattern,
                          uint64_t size, TF_Status*) {
  Access access;
  auto* elements = static_cast<decltype(pattern)*>(to->opaque);
  for (uint64_t n = 0; n < size / sizeof pattern; n++) elements[n] = pattern;
};

void DescribeExecutor(const SP_Platform*, SE_CreateStreamExecutorParams* params, TF_Status*) {
  SP_StreamExecutor& it = *params->stream_executor = {SP_STREAMEXECUTOR_STRUCT_SIZE};
  it.allocate = Allocate;
  it.deallocate = Free;
  it.device_memory_usage = Usage;
  it.get_allocator_stats = [](auto...) -> TF_Bool { return false; };
  it.host_memory_allocate = it.unified_memory_allocate = [](const SP_Device*, uint64_t size) {
    return aligned_alloc(4096, (size + 4095) / 4096 * 4096);
  };
  it.host_memory_deallocate = it.unified_memory_deallocate = kFreeHandle;

  it.memcpy_dtoh = kQueueCopy, it.memcpy_htod = kQueueCopy, it.memcpy_dtod = kQueueCopy;
  it.sync_memcpy_dtoh = kCopy, it.sync_memcpy_htod = kCopy, it.sync_memcpy_dtod = kCopy;
  it.memset = kFill, it.memset32 = kFill;
  it.mem_zero = [](const SP_Device* device, SP_Stream stream, SP_DeviceMemoryBase* to,
                   uint64_t size, TF_Status* status) {
    kFill(device, stream, to, uint8_t{0}, size, status);
  };
  it.host_callback = [](const SP_Device*, SP_Stream, SE_StatusCallbackFn call, void* argument) {
    TF_Status* status = TF_NewStatus();
    call(argument, status);
    TF_DeleteStatus(status);
    return static_cast<TF_Bool>(true);
  };

  // Nothing is ever pending, so streams, events and timers are only names.
  it.create_stream = kMakeHandle, it.create_event = kMakeHandle, it.create_timer = kMakeHandle;
  it.create_stream_with_options = [](auto* device, auto*, SP_Stream* stream, TF_Status* status) {
    kMakeHandle(device, stream, status);
  };
  it.destroy_stream = kFreeHandle, it.destroy_event = kFreeHandle, it.destroy_timer = kFreeHandle;
  it.get_event_status = [](auto...) { return SE_EVENT_COMPLETE; };
  it.create_stream_dependency = kIgnore, it.get_stream_status = kIgnore;
  it.record_event = kIgnore, it.wait_for_event = kIgnore, it.block_host_for_event = kIgnore;
  it.start_timer = kIgnore, it.stop_timer = kIgnore;
  it.block_host_until_done = kIgnore, it.synchronize_all_activity = kIgnore;
}

}  // namespace

Access::Access() {
  std::lock_guard guard(lock);
  if (accesses++ == 0) Protect();
}

Access::~Access() {
  std::lock_guard guard(lock);
  if (--accesses == 0) Protect();
}

void SE_InitPlugin(SE_PlatformRegistrationParams* params, TF_Status*) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  arena = static_cast<char*>(mmap(nullptr, kArenaBytes, PROT_NONE, flags, -1, 0));
  madvise(arena, kArenaBytes, MADV_HUGEPAGE);  // `Protect` takes time for each page.
  SimulateKernels();

  SP_Platform& platform = *params->platform = {SP_PLATFORM_STRUCT_SIZE};
  platform.name = "SIMULATED", platform.type = "GPU", platform.use_bfc_allocator = true;
  SP_PlatformFns& it = *params->platform_fns = {SP_PLATFORM_FNS_STRUCT_SIZE};
  it.get_device_count = [](auto*, int* count, auto*) { *count = Setting("SIMULATED_GPUS", 1); };
  it.create_device = [](auto*, SE_CreateDeviceParams* asked, auto*) {
    SP_Device& device = *asked->device = {SP_DEVICE_STRUCT_SIZE};
    device.ordinal = asked->ordinal;
    device.hardware_name = "Simulated GPU", device.device_vendor = device.pci_bus_id = "none";
  };
  it.create_device_fns = [](auto*, auto* asked, auto*) {
    *asked->device_fns = {SP_DEVICE_FNS_STRUCT_SIZE};
  };
  it.create_timer_fns = [](auto*, SP_TimerFns* timers, auto*) {
    *timers = {SP_TIMER_FNS_STRUCT_SIZE, nullptr, [](SP_Timer) { return uint64_t{0}; }};
  };
  it.create_stream_executor = DescribeExecutor;
  it.destroy_device = kIgnore, it.destroy_device_fns = kIgnore;
  it.destroy_stream_executor = kIgnore, it.destroy_timer_fns = kIgnore;
  params->destroy_platform = kIgnore, params->destroy_platform_fns = kIgnore;
}
