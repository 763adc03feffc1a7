// A Paddle custom device, "sim". It does all its work at once, so it shows no race between streams.
#include <numeric>

#include "collectives.h"
#include "dispatch.h"

constexpr size_t kCards = 8;

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("sim"), params->sub_device_type = const_cast<char*>("v1");
  C_DeviceInterface& device = *params->interface;
  device = {sizeof device};

  does_nothing(device.initialize), does_nothing(device.finalize);
  does_nothing(device.init_device), does_nothing(device.deinit_device);
  static thread_local int current;
  device.set_device = [](const C_Device card) { return current = card->id, C_SUCCESS; };
  device.get_device = [](const C_Device card) { return card->id = current, C_SUCCESS; };
  device.get_device_count = [](size_t* count) { return *count = kCards, C_SUCCESS; };
  device.get_device_list = [](size_t* ids) { return std::iota(ids, ids + kCards, 0), C_SUCCESS; };

  device.create_stream = [](const C_Device, C_Stream* stream) { return *stream = C_Stream(new char), C_SUCCESS; };
  device.create_event = [](const C_Device, C_Event* event) { return *event = C_Event(1), C_SUCCESS; };
  does_nothing(device.destroy_stream), does_nothing(device.destroy_event);
  does_nothing(device.record_event), does_nothing(device.stream_wait_event);
  const auto wait = [](auto...) {
    if (!kernel_depth) host_waits("a wait for the device");
    return C_SUCCESS;
  };
  device.synchronize_device = wait, device.synchronize_stream = wait, device.synchronize_event = wait;

  add_memory(device), add_collectives(device), add_graphs(device);
}
