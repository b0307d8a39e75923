// A TensorFlow pluggable device whose memory is the host's. It holds and copies tensors, and
// computes nothing. KIND is its device type, and the environment variable FAKE_<KIND>S its count.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"

typedef const SP_Device* Device;
typedef SP_DeviceMemoryBase Memory;

static void do_nothing() {}

static void* host_allocate(Device device, uint64_t size) {
  return aligned_alloc(256, (size / 256 + 1) * 256);
}
static void host_free(Device device, void* memory) { free(memory); }
static void allocate(Device device, uint64_t size, int64_t space, Memory* memory) {
  *memory = (Memory){.struct_size = SP_DEVICE_MEMORY_BASE_STRUCT_SIZE,
                     .opaque = host_allocate(device, size),
                     .size = size};
}
static void deallocate(Device device, Memory* memory) { free(memory->opaque); }
static TF_Bool no_stats(Device device, SP_AllocatorStats* stats) { return 0; }
static TF_Bool memory_usage(Device device, int64_t* available, int64_t* total) {
  *available = *total = 4LL << 30;
  return 1;
}

// Every operation has ended by the time that its call returns, so streams and events are tokens.
static char token;
static void make_token(Device device, void** made, TF_Status* status) { *made = &token; }
static void make_token_with(Device device, const void* options, void** made, TF_Status* status) {
  *made = &token;
}
static SE_EventStatus complete(Device device, SP_Event event) { return SE_EVENT_COMPLETE; }
static uint64_t no_time(SP_Timer timer) { return 0; }
static TF_Bool call_now(Device device, SP_Stream stream, SE_StatusCallbackFn callback, void* data) {
  // Looked up here, since linking against TensorFlow takes ten seconds.
  void* tensorflow = dlopen("libtensorflow_framework.so.2", RTLD_LAZY | RTLD_NOLOAD);
  TF_Status* status = ((TF_Status* (*)(void))dlsym(tensorflow, "TF_NewStatus"))();
  callback(data, status);
  ((void (*)(TF_Status*))dlsym(tensorflow, "TF_DeleteStatus"))(status);
  return 1;
}

#define COPY(name, Target, Source, target, source)                                      \
  static void sync_##name(Device d, Target to, Source from, uint64_t n, TF_Status* s) { \
    memcpy(target, source, n);                                                          \
  }                                                                                     \
  static void name(Device d, SP_Stream stream, Target to, Source from, uint64_t n,      \
                   TF_Status* s) {                                                      \
    memcpy(target, source, n);                                                          \
  }
COPY(download, void*, const Memory*, to, from->opaque)
COPY(upload, Memory*, const void*, to->opaque, from)
COPY(duplicate, Memory*, const Memory*, to->opaque, from->opaque)

static void zero(Device device, SP_Stream stream, Memory* memory, uint64_t size, TF_Status* s) {
  memset(memory->opaque, 0, size);
}

static void count_devices(const SP_Platform* platform, int* count, TF_Status* status) {
  const char* given = getenv("FAKE_" KIND "S");
  *count = given ? atoi(given) : 1;
}
static void create_device(const SP_Platform* platform, SE_CreateDeviceParams* p, TF_Status* s) {
  p->device->struct_size = SP_DEVICE_STRUCT_SIZE;
  p->device->ordinal = p->ordinal;
  p->device->hardware_name = "fake";
}
static void create_device_fns(const SP_Platform* platform, SE_CreateDeviceFnsParams* p,
                              TF_Status* status) {
  p->device_fns->struct_size = SP_DEVICE_FNS_STRUCT_SIZE;
}
static void create_timer_fns(const SP_Platform* platform, SP_TimerFns* fns, TF_Status* status) {
  fns->nanoseconds = no_time;
}

static void create_executor(const SP_Platform* platform, SE_CreateStreamExecutorParams* p,
                            TF_Status* status) {
  void* idle = do_nothing;
  *p->stream_executor = (SP_StreamExecutor){
      .struct_size = SP_STREAMEXECUTOR_STRUCT_SIZE,
      .allocate = allocate,
      .deallocate = deallocate,
      .host_memory_allocate = host_allocate,
      .host_memory_deallocate = host_free,
      .get_allocator_stats = no_stats,
      .device_memory_usage = memory_usage,
      .create_stream = (void*)make_token,
#ifdef HAS_STREAM_OPTIONS
      .create_stream_with_options = (void*)make_token_with,
#endif
      .create_event = (void*)make_token,
      .create_timer = (void*)make_token,
      .get_event_status = complete,
      .host_callback = call_now,
      .memcpy_dtoh = download,
      .memcpy_htod = upload,
      .memcpy_dtod = duplicate,
      .sync_memcpy_dtoh = sync_download,
      .sync_memcpy_htod = sync_upload,
      .sync_memcpy_dtod = sync_duplicate,
      .mem_zero = zero,
      .memset = idle,
      .memset32 = idle,
      .destroy_stream = idle,
      .destroy_event = idle,
      .destroy_timer = idle,
      .create_stream_dependency = idle,
      .get_stream_status = idle,
      .record_event = idle,
      .wait_for_event = idle,
      .start_timer = idle,
      .stop_timer = idle,
      .block_host_for_event = idle,
      .block_host_until_done = idle,
      .synchronize_all_activity = idle,
  };
}

void SE_InitPlugin(SE_PlatformRegistrationParams* p, TF_Status* status) {
  void* idle = do_nothing;
  *p->platform = (SP_Platform){.struct_size = SP_PLATFORM_STRUCT_SIZE,
                               .name = "FAKE_" KIND,
                               .type = KIND,
                               .use_bfc_allocator = 1,
                               .force_memory_growth = 1};
  *p->platform_fns = (SP_PlatformFns){.struct_size = SP_PLATFORM_FNS_STRUCT_SIZE,
                                      .get_device_count = count_devices,
                                      .create_device = create_device,
                                      .create_device_fns = create_device_fns,
                                      .create_stream_executor = create_executor,
                                      .create_timer_fns = create_timer_fns,
                                      .destroy_device = idle,
                                      .destroy_device_fns = idle,
                                      .destroy_stream_executor = idle,
                                      .destroy_timer_fns = idle};
  p->destroy_platform = idle;
  p->destroy_platform_fns = idle;
}
