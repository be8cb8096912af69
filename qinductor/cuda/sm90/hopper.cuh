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

  // A warp tells each of the blocks that may load into a stage.
  template <int BLOCKS>
  void release() const {
    if (threadIdx.x % 32 < BLOCKS) BLOCKS > 1 ? arrive_in(threadIdx.x % 32) : arrive();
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

// Copy a box to one address in each of so many blocks, whose bits are set in `blocks`, and count its bytes at
// their `landed`. TMA reads zeros past an edge.
template <int SHARERS, int RANK>
void load_box(unsigned to, const TensorMap& map, const int (&at)[RANK], Barrier landed, unsigned short blocks = (1 << SHARERS) - 1) {
#define COPY(rank, corner, kind, mask)                                                                            \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" kind           \
               " [%0], [%1, {" corner "}], [%2]" mask ";" ::"r"(to), "l"(&map), "r"(landed.address), "h"(blocks), \
               "r"(at[0]), "r"(at[1]), "r"(at[2 % RANK]), "r"(at[3 % RANK]), "r"(at[4 % RANK]) : "memory")
#define COPY_AT_RANK(rank, corner)                                                          \
  if constexpr (RANK == rank && SHARERS > 1) COPY(#rank "d", corner, ".multicast::cluster", ", %3"); \
  if constexpr (RANK == rank && SHARERS == 1) COPY(#rank "d", corner, "", "")
  COPY_AT_RANK(2, "%4, %5");
  COPY_AT_RANK(4, "%4, %5, %6, %7");
  COPY_AT_RANK(5, "%4, %5, %6, %7, %8");
#undef COPY_AT_RANK
#undef COPY
}

inline void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Our kernels may start before the stream's previous one has ended. They touch no tensor until this returns.
inline void follow_previous_kernel() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// How wgmma is told of rows of 128 bytes, swizzled in groups of eight.
// If it reads them transposed, a longer row goes on at the same place in the `next` box.
inline unsigned long long describe_rows(unsigned address, unsigned next = 16) {
  constexpr unsigned long long SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = (1024ull / 16) << 32;
  return SWIZZLE_128 | GROUP_STRIDE | next / 16 << 16 | (address & 0x3FFFF) / 16;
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
