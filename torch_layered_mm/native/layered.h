// What a kernel's caller does in C++, as `cpu/program.py` does in Python.
#include <pthread.h>
#include <sys/auxv.h>

#include <algorithm>
#include <cstdint>
#include <new>
#include <stdexcept>
#include <vector>

#include <torch/csrc/stable/c/shim.h>

namespace layered {
namespace {

using Entry = int64_t (*)(int64_t*);

// OpenMP's threads don't survive a fork, and a child that waits for them hangs.
bool threads_are_lost = false, threads_were_in_use = false;
const int watches_forks = pthread_atfork(
    [] {
      uint32_t threads = 1;
      torch_get_num_threads(&threads);
      threads_were_in_use = threads > 1;
    },
    nullptr,
    [] { threads_are_lost |= threads_were_in_use; });

void require_instructions() {
#ifdef __x86_64__
  static const bool has_them = LAYERED_X86_FEATURES;
#else
  static const bool has_them = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  if (!has_them) {
    throw std::runtime_error(
        "this model holds torch_layered_mm's " LAYERED_INSTRUCTION_SET " kernels, and the processor lacks their "
        "instructions; compile it on a processor like this one");
  }
}

bool is_complete(int64_t status) {
  if (status & LAYERED_NO_MEMORY) {
    throw std::bad_alloc();
  }
  return status == 0;
}

// There is an entry for each count from 1, and the last takes any more. `in_float32` computes the outputs that
// integers couldn't hold, which they have left NaN.
template <typename Bits, Bits INFINITE, int64_t ENTRIES>
void multiply(const Entry (&entries)[ENTRIES], Entry in_float32, int64_t* words, int64_t count, int64_t outputs) {
  if (count == 0 || is_complete(entries[std::min(count, ENTRIES) - 1](words))) {
    return;
  }
  auto* out = reinterpret_cast<Bits*>(words[LAYERED_OUT]);
  std::vector<Bits> exact(outputs);
  words[LAYERED_OUT] = reinterpret_cast<int64_t>(exact.data());
  is_complete(in_float32(words));
  for (int64_t at = 0; at < outputs; ++at) {
    if ((out[at] & (Bits(-1) >> 1)) > INFINITE) {
      out[at] = exact[at];
    }
  }
}

}  // namespace
}  // namespace layered
