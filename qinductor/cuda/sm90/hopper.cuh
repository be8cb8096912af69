// Hopper's asynchronous machinery. Addresses in shared memory are 32-bit numbers.
#pragma once

struct alignas(64) TensorMap {
  char opaque[128];
};

struct Barrier {
  unsigned address;

  void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  // Arrive, and have the phase also wait for so many bytes from TMA.
  void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Arrive at the same barrier in a block of the cluster.
  void arrive_in(int block) const {
    asm volatile(
        "{ .reg .b32 peer; mapa.shared::cluster.u32 peer, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [peer]; }" ::
            "r"(address), "r"(block) : "memory");
  }

  void wait(unsigned parity) const {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }" ::
            "r"(address), "r"(parity) : "memory");
  }
};

// The stages, then two barriers for each. Every block of a cluster has them at the same address.
template <int STAGES, int STAGE_BYTES>
struct RingOf {
  unsigned base, stage = 0, lap = 0;

  unsigned start() const { return base + stage * STAGE_BYTES; }
  Barrier filled() const { return {base + STAGES * STAGE_BYTES + stage * 16}; }
  Barrier emptied() const { return {filled().address + 8}; }

  void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }

  void skip(unsigned steps) {
    lap ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

inline void store_shared(unsigned address, unsigned word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

// Without this, wgmma need not see what a thread has stored in shared memory.
inline void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Two warpgroups meet at a numbered barrier. Only one of them waits there.
inline void wait_for_turn(int number) { asm volatile("bar.sync %0, 256;" ::"r"(number) : "memory"); }
inline void give_turn(int number) { asm volatile("bar.arrive %0, 256;" ::"r"(number) : "memory"); }

template <int COUNT>
void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Copy a box to one address in each block whose bit is set in `blocks`, and count its bytes at their `landed`.
// The box starts at 0 in all dimensions but the first and the last. TMA reads zeros past an edge.
template <int RANK, bool SHARED>
void load_box(unsigned to, const TensorMap& map, int first, int last, Barrier landed, unsigned short blocks) {
#define COPY(rank, zeros, kind, mask)                                                                      \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" kind    \
               " [%0], [%1, {%2, " zeros "%3}], [%4]" mask ";" ::"r"(to), "l"(&map), "r"(first), "r"(last), \
               "r"(landed.address), "h"(blocks) : "memory")
  if constexpr (RANK == 2 && SHARED) COPY("2d", "", ".multicast::cluster", ", %5");
  if constexpr (RANK == 2 && !SHARED) COPY("2d", "", "", "");
  if constexpr (RANK == 5 && SHARED) COPY("5d", "0, 0, 0, ", ".multicast::cluster", ", %5");
  if constexpr (RANK == 5 && !SHARED) COPY("5d", "0, 0, 0, ", "", "");
#undef COPY
}

inline void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Our kernels may start before the stream's previous one has ended. They touch no tensor until this returns.
inline void follow_previous_kernel() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// How wgmma is told of rows of 128 bytes, swizzled in groups of eight.
inline unsigned long long describe_rows(unsigned address) {
  constexpr unsigned long long SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = (1024ull / 16) << 32;
  return SWIZZLE_128 | GROUP_STRIDE | 1 << 16 | (address & 0x3FFFF) / 16;
}

inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int UNFINISHED>
void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory");
}

// The compiler does not know that a sum changes until that wait. Its reads stay behind this.
inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
inline void pin(unsigned& sum) { asm volatile("" : "+r"(sum)::"memory"); }
inline void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
