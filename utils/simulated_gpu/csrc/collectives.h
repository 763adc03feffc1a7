// Collectives through a shared file: each rank writes its slot, and reads the others' between two barriers.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>

#include "memory.h"

struct Communicator {
  static constexpr size_t kHeader = 4096, kSlot = 512 << 20, kIdSize = 256;
  struct Header {
    std::atomic<int> ready;
    pthread_barrier_t barrier;
  };

  size_t size, rank;
  char* base;

  Header& header() const { return *reinterpret_cast<Header*>(base); }
  char* slot(size_t owner) const { return base + kHeader + owner * kSlot; }
  void meet() const { pthread_barrier_wait(&header().barrier); }

  C_Status exchange(const char* name, const void* mine, size_t bytes, void* out, std::function<void()> read) const {
    if (bytes > kSlot) return C_FAILED;
    const std::string description = name + (" " + address(mine)) + " " + address(out) + " " + std::to_string(bytes);
    launch(description, [=] { memcpy(slot(rank), mine, bytes), meet(), read(), meet(); });
    return C_SUCCESS;
  }

  // Of `whole` numbers from each rank, the sums of `count` from `first` on.
  C_Status sum(void* in, size_t whole, void* out, size_t first, size_t count, C_DataType type, C_CCLReduceOp op) const {
    if (type != FLOAT32 || op != SUM) return C_FAILED;
    return exchange("sum", in, whole * sizeof(float), out, [=] {
      for (size_t i = 0; i < count; ++i) {
        float total = 0;
        for (size_t owner = 0; owner < size; ++owner) total += reinterpret_cast<float*>(slot(owner))[first + i];
        static_cast<float*>(out)[i] = total;
      }
    });
  }
};

inline const Communicator& communicator(C_CCLComm handle) { return *reinterpret_cast<Communicator*>(handle); }

inline size_t bytes_of(size_t count, C_DataType type) {
  if (type == BOOL || type == UINT8 || type == INT8) return count;
  return count * (type == FLOAT16 || type == BFLOAT16 ? 2 : type == INT64 || type == FLOAT64 ? 8 : 4);
}

// The id of a group is the path of its file.
inline C_Status join(size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* handle) {
  const char* path = static_cast<char*>(id->data);
  const size_t length = Communicator::kHeader + size * Communicator::kSlot;
  const int file = open(path, O_RDWR);
  if (file < 0 || ftruncate(file, length)) return C_FAILED;
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  auto* group = new Communicator{size, rank, static_cast<char*>(base)};
  if (rank == 0) {
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared), pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&group->header().barrier, &shared, size), group->header().ready = 1;
  }
  while (!group->header().ready) usleep(1000);
  group->meet();
  if (rank == 0) unlink(path);
  return *handle = reinterpret_cast<C_CCLComm>(group), close(file), C_SUCCESS;
}

inline void add_collectives(C_DeviceInterface& device) {
  does_nothing(device.xccl_destroy_comm), does_nothing(device.xccl_group_start), does_nothing(device.xccl_group_end);
  device.xccl_get_comm_name = [](C_CCLComm, char* name) { return strcpy(name, "sim"), C_SUCCESS; };
  device.xccl_get_unique_id_size = [](size_t* size) { return *size = Communicator::kIdSize, C_SUCCESS; };
  device.xccl_get_unique_id = [](C_CCLRootId* id) {
    char* path = static_cast<char*>(memset(id->data, 0, Communicator::kIdSize));
    snprintf(path, Communicator::kIdSize, "%s/simulated-gpu-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    return close(mkstemp(path)) ? C_FAILED : C_SUCCESS;
  };
  device.xccl_comm_init_rank = join;
  device.xccl_all_reduce = [](void* in, void* out, size_t n, C_DataType type, C_CCLReduceOp op, C_CCLComm c, C_Stream) {
    return communicator(c).sum(in, n, out, 0, n, type, op);
  };
  device.xccl_reduce_scatter = [](void* in, void* out, size_t n, C_DataType type, C_CCLReduceOp op, C_CCLComm c,
                                  C_Stream) {
    const auto& group = communicator(c);
    return group.sum(in, n * group.size, out, n * group.rank, n, type, op);
  };
  device.xccl_broadcast = [](void* x, size_t n, C_DataType type, size_t root, C_CCLComm c, C_Stream) {
    const size_t bytes = bytes_of(n, type);
    return communicator(c).exchange("broadcast", x, bytes, x, [=] { memcpy(x, communicator(c).slot(root), bytes); });
  };
  device.xccl_all_gather = [](void* in, void* out, size_t n, C_DataType type, C_CCLComm c, C_Stream) {
    const size_t bytes = bytes_of(n, type);
    return communicator(c).exchange("all_gather", in, bytes, out, [=] {
      for (size_t owner = 0; owner < communicator(c).size; ++owner)
        memcpy(static_cast<char*>(out) + owner * bytes, communicator(c).slot(owner), bytes);
    });
  };
  // The parts are equal, and lie one after another.
  device.xccl_all_to_all = [](const void** in, const size_t* counts, const C_DataType* types, void** outs,
                              const size_t*, const C_DataType*, size_t rank, size_t size, C_CCLComm c, C_Stream) {
    const size_t bytes = bytes_of(counts[0], types[0]);
    return communicator(c).exchange("all_to_all", in[0], bytes * size, outs[0], [=, out = outs[0]] {
      for (size_t owner = 0; owner < size; ++owner)
        memcpy(static_cast<char*>(out) + owner * bytes, communicator(c).slot(owner) + rank * bytes, bytes);
    });
  };
}
