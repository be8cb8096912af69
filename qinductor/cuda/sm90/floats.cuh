// The element types, under torch's names, and eight of them at a time between memory and float32.
#pragma once

using int32 = int;
using float32 = float;
struct bfloat16 { unsigned short bits; };
struct float16 { unsigned short bits; };
struct float8_e4m3fn { unsigned char bits; };

struct Eight {
  float values[8];

  float& operator[](int i) { return values[i]; }
  float operator[](int i) const { return values[i]; }
};

inline Eight repeated(float x) { return {{x, x, x, x, x, x, x, x}}; }

inline float widen(float x) { return x; }
inline float widen(bfloat16 x) { return __uint_as_float(x.bits << 16); }
inline float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two elements in the low bits of a word, the first one lowest.
inline float2 unpack_pair(bfloat16, unsigned pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }
inline float2 unpack_pair(float16, unsigned pair) {
  return {widen(float16{static_cast<unsigned short>(pair)}), widen(float16{static_cast<unsigned short>(pair >> 16)})};
}
inline float2 unpack_pair(float8_e4m3fn, unsigned pair) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(pair)));
  return unpack_pair(float16{}, pair);
}

inline unsigned pack_pair(bfloat16, float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}
inline unsigned pack_pair(float16, float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}
inline unsigned pack_pair(float8_e4m3fn, float first, float second) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}

// Eight elements as they lie in memory.
template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Packed {
  unsigned words[2 * sizeof(T)];
};

template <class T>
Packed<T> pack(const Eight& x) {
  Packed<T> packed = {};
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    if constexpr (sizeof(T) == 4) packed.words[i] = __float_as_uint(x[i]), packed.words[i + 1] = __float_as_uint(x[i + 1]);
    else packed.words[i * sizeof(T) / 4] |= pack_pair(T{}, x[i], x[i + 1]) << i * sizeof(T) % 4 * 8;
  }
  return packed;
}

template <class T>
Eight unpack(const Packed<T>& packed) {
  Eight x;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    float2 pair;
    if constexpr (sizeof(T) == 4) pair = {__uint_as_float(packed.words[i]), __uint_as_float(packed.words[i + 1])};
    else pair = unpack_pair(T{}, packed.words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8);
    x[i] = pair.x, x[i + 1] = pair.y;
  }
  return x;
}

// What is read AGAIN for other rows is left to L1, or else the compiler would keep it in registers, and spill.
// Anything else it may load as early as it has room for.
template <bool AGAIN = false, class T>
Eight load_eight(const T* from) {
  Packed<T> packed;
#pragma unroll
  for (int i = 0; i < 2 * sizeof(T); i += 4) {
    unsigned* to = packed.words + i;
#define LOAD(kind) \
  asm volatile("ld.global" kind ".v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from + i))
    if constexpr (AGAIN) LOAD(".L1::evict_last");
    else LOAD(".nc");
#undef LOAD
  }
  return unpack(packed);
}

template <class T>
Packed<T>& eight_at(T* address) {
  return *reinterpret_cast<Packed<T>*>(address);
}
