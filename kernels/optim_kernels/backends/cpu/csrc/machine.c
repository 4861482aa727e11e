// What the processor and the operating system offer. Every processor runs the plain build of this.
#include <sys/mman.h>

#include "simd.h"

#ifdef __x86_64__
#include <cpuid.h>
#define HAS(feature) __builtin_cpu_supports(feature)

// Older compilers have no names for these two.
static bool has_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

static bool has_avx512_bf16(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 5;
}
#else
#define HAS(feature) false

static bool has_f16c(void) { return false; }
static bool has_avx512_bf16(void) { return false; }
#endif

EXPORT bool supports_avx2(void) { return HAS("avx2") && HAS("fma") && has_f16c(); }

EXPORT bool supports_avx512(void) {
    return supports_avx2() && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") &&
           HAS("avx512vl");
}

EXPORT bool supports_avx512_bf16(void) { return supports_avx512() && has_avx512_bf16(); }

// AMD's processors multiply bfloat16 at twice float32's rate. Intel's vector units do not.
EXPORT bool has_fast_bfloat16(void) {
#ifdef __AVX512BF16__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// Huge pages spread a block of a matrix evenly over the level-2 cache. Only a hint.
EXPORT void prefer_huge_pages(void *start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    const int64_t page = 2 << 20;
    int64_t first = round_up((intptr_t)start, page), end = ((intptr_t)start + bytes) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
#endif
}
