// The device's memory is the host's, with a limit. Copies to and from it are counted.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "paddle/phi/common/memory_utils.h"
#include "paddle/phi/core/enforce.h"
#include "paddle/phi/core/memory/allocation/allocator.h"
#include "state.h"

struct Memory {
  static constexpr size_t kAlignment = 256, kPoolSize = size_t{1} << 36;

  std::mutex mutex;
  std::map<char*, size_t> chunks;
  size_t used = 0;
  // What is allocated during a capture lies here, in order, so that equal captures get equal addresses.
  char* const pool = static_cast<char*>(
      mmap(nullptr, kPoolSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  size_t pool_end = 0, pool_chunks = 0;

  bool in_pool(const void* p) const { return p >= pool && p < pool + kPoolSize; }

  void* allocate(size_t size) {
    std::lock_guard lock(mutex);
    if (used + size > size_t(sim_state.memory_limit))
      PADDLE_THROW_BAD_ALLOC(common::errors::ResourceExhausted("Out of memory error on the simulated GPU"));
    const size_t padded = (size + kAlignment - 1) / kAlignment * kAlignment;
    char* chunk = capturing() ? pool + pool_end : static_cast<char*>(aligned_alloc(kAlignment, padded));
    if (in_pool(chunk)) pool_end += padded, ++pool_chunks;
    return used += size, chunks[chunk] = size, chunk;
  }

  void release(void* chunk, size_t size) {
    std::lock_guard lock(mutex);
    used -= size, chunks.erase(static_cast<char*>(chunk));
    if (!in_pool(chunk)) free(chunk);
    else if (--pool_chunks == 0) pool_end = 0;
  }
};
inline Memory& memory = *new Memory;  // never destroyed: Paddle frees its tensors as the process exits

enum class Direction { kUpload, kRead, kWithin };

template <Direction direction, bool blocks>
C_Status copy(const C_Device, void* to, const void* from, size_t size) {
  if (kernel_depth) return memmove(to, from, size), C_SUCCESS;
  if (direction == Direction::kWithin) {
    launch("copy " + address(from) + " " + address(to) + " " + std::to_string(size), [=] { memmove(to, from, size); });
    return C_SUCCESS;
  }
  const bool uploads = direction == Direction::kUpload;
  sim_state.uploads += uploads;
  if (uploads) forbid_in_capture("an upload");
  if (blocks || !uploads) host_waits(uploads ? "an upload" : "a read of the device");
  return sim_state.dry && !uploads ? memset(to, 0, size) : memmove(to, from, size), C_SUCCESS;
}

template <Direction direction>
C_Status queued_copy(const C_Device device, C_Stream, void* to, const void* from, size_t size) {
  return copy<direction, false>(device, to, from, size);
}

// Paddle starts a thread for each copy on a custom device, and a CPU kernel may make one for each row.
inline void copy_directly_in_kernels() {
  auto& methods = *phi::MemoryUtils::Instance().memory_method_;  // private
  static auto blocking = methods.copy;
  static auto queued = methods.copy_with_stream;
  methods.copy = [](phi::Place to_place, void* to, phi::Place place, const void* from, size_t size) {
    kernel_depth ? void(memmove(to, from, size)) : blocking(to_place, to, place, from, size);
  };
  methods.copy_with_stream = [](phi::Place to_place, void* to, phi::Place place, const void* from, size_t size,
                                void* stream) {
    kernel_depth ? void(memmove(to, from, size)) : queued(to_place, to, place, from, size, stream);
  };
}

inline void add_memory(C_DeviceInterface& device) {
  device.device_memory_allocate = [](const C_Device, void** p, size_t size) {
    return *p = memory.allocate(size), C_SUCCESS;
  };
  device.device_memory_deallocate = [](const C_Device, void* p, size_t size) {
    return memory.release(p, size), C_SUCCESS;
  };
  device.device_memory_stats = [](const C_Device, size_t* total, size_t* left) {
    return *total = sim_state.memory_limit, *left = *total - memory.used, C_SUCCESS;
  };
  device.device_min_chunk_size = [](const C_Device, size_t* size) { return *size = Memory::kAlignment, C_SUCCESS; };
  device.memory_copy_h2d = copy<Direction::kUpload, true>;
  device.memory_copy_d2h = copy<Direction::kRead, true>;
  device.memory_copy_d2d = copy<Direction::kWithin, true>;
  device.async_memory_copy_h2d = queued_copy<Direction::kUpload>;
  device.async_memory_copy_d2h = queued_copy<Direction::kRead>;
  device.async_memory_copy_d2d = queued_copy<Direction::kWithin>;
}
