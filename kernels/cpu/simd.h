// Vectors of floats, as wide as the machine's. Built with -ffp-contract=off: every fused multiply-add is written
// out, so that a sum has the same bits in whichever tile shape it is computed.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(PORTABLE_LANES) // lets one machine test the code of every width
#define LANES PORTABLE_LANES
#elif defined(__AVX512F__)
#define LANES 16
#define X86(name) _mm512_##name
typedef long long x86_halves __attribute__((vector_size(32)));
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define X86(name) _mm256_##name
typedef long long x86_halves __attribute__((vector_size(16)));
#else
#define LANES 4
#endif

#if defined(X86)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
typedef __fp16 half;
#else
typedef _Float16 half;
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

enum { FLOAT32, FLOAT16, BFLOAT16, FLOAT8 }; // how weights, adapters and KV are stored. Only KV may be FLOAT8 (E4M3)

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
INLINE long round_up(long a, long b) { return ceil_div(a, b) * b; }
INLINE long size_of(long type) { return type == FLOAT32 ? 4 : type == FLOAT8 ? 1 : 2; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

INLINE vec larger(vec a, vec b) {
#if defined(X86)
    return X86(max_ps)(b, a);
#else
    return choose(b > a, b, a);
#endif
}

INLINE ivec count_from(long first) {
    ivec lanes;
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = i;
    return lanes + (int32_t)first;
}

INLINE vec mul_add(vec a, vec b, vec c) {
#if defined(X86)
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__) && LANES == 4
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

// Returns v, from a register. GCC would otherwise load it again for each multiply-add that uses it.
INLINE vec held(vec v) {
#if defined(X86)
    __asm__("" : "+v"(v));
#endif
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

// Loads and stores at the end of a row, where only `count` floats exist and that may be fewer than a vector.
static __attribute__((noinline, cold)) vec load_end(const float *from, long count, float fill) {
    vec v = splat(fill);
    memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE vec load_some(const float *from, long count, float fill) {
    return count >= LANES ? load(from) : load_end(from, count, fill);
}

INLINE void store_some(float *to, long count, vec v) {
    if (count >= LANES) store(to, v);
    else memcpy(to, &v, count * sizeof(float));
}

INLINE float get(long type, const void *from, long index) {
    if (type == FLOAT32) return ((const float *)from)[index];
#if defined(X86)
    if (type == FLOAT16) return _cvtsh_ss(((const uint16_t *)from)[index]);
#else
    if (type == FLOAT16) return ((const half *)from)[index];
#endif
    uint32_t bits = (uint32_t)((const uint16_t *)from)[index] << 16;
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// Rounds to the nearest E4M3 float, with ties to even. Whatever is too large becomes the largest, 448. NaN stays.
INLINE uint8_t to_fp8(float x) {
    float size = fabsf(x) < 448 ? fabsf(x) : 448;
    uint32_t bits;
    memcpy(&bits, &size, sizeof bits);
    uint8_t code = size < 0x1p-6f ? (int)rintf(size * 512) : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return x != x ? 127 : code | (x < 0) << 7;
}

// The E4M3 floats in the words' low bytes. Read as a normal number, a subnormal one is halfway from its value to 2^-6.
INLINE vec from_fp8(uvec words) {
    vec normal = (vec)(((words & 127) << 20) + (120 << 23));
    return (vec)((uvec)-larger(-normal, mul_add(normal, splat(-2), splat(0x1p-6f))) | (words & 128) << 24);
}

INLINE ivec widen_bytes(const char *from) {
#if defined(X86)
    __m128i bytes = {0};
    memcpy(&bytes, from, LANES);
    return (ivec)X86(cvtepu8_epi32)(bytes);
#else
    ivec v;
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = (uint8_t)from[i];
    return v;
#endif
}

INLINE void put(long type, void *to, long index, float x) {
    if (type == FLOAT32) {
        ((float *)to)[index] = x;
    } else if (type == FLOAT8) {
        ((uint8_t *)to)[index] = to_fp8(x);
    } else if (type == FLOAT16) {
#if defined(X86)
        ((uint16_t *)to)[index] = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
        ((half *)to)[index] = x;
#endif
    } else {
        uint32_t bits;
        memcpy(&bits, &x, sizeof bits);
        ((uint16_t *)to)[index] = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; // ties go to even
    }
}

INLINE vec widen_fp8(const char *from) {
#if defined(X86) // the same bits, one place further from the sign, are the float16 that is 256 times smaller
    typedef int16_t shorts __attribute__((vector_size(2 * LANES)));
#if LANES == 16
    shorts codes = (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#else
    shorts codes = (shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)from));
#endif
    return (vec)X86(cvtph_ps)((x86_halves)((codes * 128 & ~0x4000) | ((codes & 127) == 127))) * 256;
#else
    const ivec codes = widen_bytes(from);
    return choose((codes & 127) == 127, splat(NAN), from_fp8((uvec)codes));
#endif
}

INLINE vec widen(long type, const char *from) {
    if (type == FLOAT32) return load(from);
    if (type == FLOAT8) return widen_fp8(from);
#if defined(X86)
    x86_halves halves;
    memcpy(&halves, from, sizeof halves);
#if LANES == 8 // a load and one shuffle within each half, where a move across the halves is slow
    const ivec places = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                         0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
    if (type == BFLOAT16) return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), (__m256i)places);
#elif defined(__AVX512BW__) // one shuffle, in place of a shuffle and a shift
    const __m512i places = (__m512i)(count_from(0) << 16), words = _mm512_castsi256_si512(halves);
    if (type == BFLOAT16) return (vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, places, words);
#endif
    return type == FLOAT16 ? (vec)X86(cvtph_ps)(halves) : (vec)((uvec)X86(cvtepu16_epi32)(halves) << 16);
#else
    vec v;
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = get(type, from, i);
    return v;
#endif
}

// Vector `v` of a row of weights of this type, and of the sums that they go into. AVX2 widens bfloat16 as it loads it,
// by interleaving it with zeros. That swaps the middle two quarters of each pair of vectors, so rows hold whole pairs.
#if defined(X86) && LANES == 8
enum { INTERLEAVES = true };

INLINE vec widen_in_row(long type, const char *row, int v) {
    if (type != BFLOAT16) return widen(type, row + v * LANES * size_of(type));
    __asm__("" ::: "memory"); // makes each unpack load for itself, which is cheaper than a shared load
    __m256i zeros = {0}, pair = (__m256i)load(row + v / 2 * sizeof(vec));
    return (vec)(v % 2 ? _mm256_unpackhi_epi16(zeros, pair) : _mm256_unpacklo_epi16(zeros, pair));
}

INLINE vec load_in_row(long type, const float *row, int v) {
    const float *own = row + v * LANES, *first = own - v % 2 * 4;
    if (type != BFLOAT16) return load(own);
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(first)), _mm_loadu_ps(first + LANES), 1);
}

INLINE void store_in_row(long type, float *row, int v, vec sums) {
    float *own = row + v * LANES, *first = own - v % 2 * 4;
    if (type == BFLOAT16) {
        _mm_storeu_ps(first, _mm256_castps256_ps128(sums));
        _mm_storeu_ps(first + LANES, _mm256_extractf128_ps(sums, 1));
    } else {
        store(own, sums);
    }
}
#else
enum { INTERLEAVES = false };

INLINE vec widen_in_row(long type, const char *row, int v) { return widen(type, row + v * LANES * size_of(type)); }
INLINE vec load_in_row(long type, const float *row, int v) { return load(row + v * LANES); }
INLINE void store_in_row(long type, float *row, int v, vec sums) { store(row + v * LANES, sums); }
#endif

typedef float vec4 __attribute__((vector_size(16)));

INLINE vec4 sum_of_fours(vec v) {
    vec4 fours[LANES / 4];
    memcpy(fours, &v, sizeof v);
    UNROLLED for (int i = 1; i < LANES / 4; i++) fours[0] += fours[i];
    return fours[0];
}

INLINE float sum_of(vec v) {
    const vec4 four = sum_of_fours(v);
    return (four[0] + four[2]) + (four[1] + four[3]);
}

// Stores the sum of each of four vectors. They share their shuffles, and so round otherwise than in sum_of.
INLINE void store_four_sums(float *to, const vec *v) {
#if defined(X86)
    const vec ab = X86(unpacklo_ps)(v[0], v[1]) + X86(unpackhi_ps)(v[0], v[1]);
    const vec cd = X86(unpacklo_ps)(v[2], v[3]) + X86(unpackhi_ps)(v[2], v[3]);
    const vec4 sums = sum_of_fours(X86(shuffle_ps)(ab, cd, 0x44) + X86(shuffle_ps)(ab, cd, 0xee));
    memcpy(to, &sums, sizeof sums);
#else
    UNROLLED for (int i = 0; i < 4; i++) to[i] = sum_of(v[i]);
#endif
}

INLINE float max_of(vec v) {
    UNROLLED for (int span = LANES / 2; span; span /= 2) {
        vec others;
        UNROLLED for (int i = 0; i < LANES; i++) others[i] = v[i ^ span];
        v = larger(v, others);
    }
    return v[0];
}

// exp(x), for x up to 88. Exactly 1 at 0, exactly 0 below -80 (which keeps slow subnormals out), and NaN for NaN.
INLINE vec exp_of(vec x) {
    const vec rounder = splat(12582912.0f); // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
    vec shifted = mul_add(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = mul_add(n, splat(-1.42860677e-6f), mul_add(n, splat(-0.693145752f), x));
    const float taylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    vec series = splat(1 / 5040.0f);
    UNROLLED for (int i = 0; i < 7; i++) series = mul_add(series, r, splat(taylor[i]));
    return choose(x < -80.0f, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

// log(x), for positive, normal x: x = m * 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
INLINE vec log_of(vec x) {
    ivec e = ((ivec)x - 0x3f3504f3) >> 23; // the bits of sqrt(1/2)
    vec m = (vec)((uvec)x - ((uvec)e << 23)), s = (m - 1.0f) / (m + 1.0f), series = splat(2 / 9.0f);
    UNROLLED for (int odd = 7; odd > 0; odd -= 2) series = mul_add(series, s * s, splat(2.0f / odd));
    return mul_add(__builtin_convertvector(e, vec), splat(0.693147181f), series * s);
}

INLINE vec sigmoid_of(vec x) { return 1.0f / (1.0f + exp_of(choose(x < -80.0f, splat(80), -x))); }

INLINE vec capped(vec x, float cap) { return (sigmoid_of(x * (2 / cap)) - 0.5f) * (2 * cap); } // cap * tanh(x / cap)
