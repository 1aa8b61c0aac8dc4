// A small product written with CuTe, which knows the fragments' layouts by itself.
// One block multiplies A (32 x 64) by the transpose of B (32 x 64), through shared memory.
#include <cute/tensor.hpp>

using namespace cute;

extern "C" __global__ void product(const INPUT* a, const INPUT* b, OUTPUT* c) {
    constexpr auto shape = Shape<_32, _64>{};
    constexpr auto a_layout = make_layout(shape, LayoutRight{});
    constexpr auto b_layout = make_layout(shape, B_ORDER{});
    __shared__ __align__(16) INPUT a_stage[32 * 64], b_stage[32 * 64];

    for (int i = threadIdx.x; i < sizeof(a_stage) / 16; i += 128) {
        using Copy = SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>;
        Copy::copy(((const uint128_t*)a)[i], ((uint128_t*)a_stage)[i]);
        Copy::copy(((const uint128_t*)b)[i], ((uint128_t*)b_stage)[i]);
    }
    cp_async_fence();
    cp_async_wait<0>();
    __syncthreads();

    auto left = make_tensor(make_smem_ptr(a_stage), a_layout);
    auto right = make_tensor(make_smem_ptr(b_stage), b_layout);
    auto result = make_tensor(make_gmem_ptr(c), make_layout(Shape<_32, _32>{}, LayoutRight{}));

    auto mma = make_tiled_mma(ATOM{}, Layout<Shape<_2, _2>>{}, Tile<_32, _32, Underscore>{});
    auto mine = mma.get_slice(threadIdx.x);
    auto a_registers = mine.partition_fragment_A(left);
    auto b_registers = mine.partition_fragment_B(right);
    auto sums = mine.partition_fragment_C(result);

    auto load = [](auto copier, auto const& source, auto& registers) {
        auto own = copier.get_slice(threadIdx.x);
        copy(copier, own.partition_S(source), own.retile_D(registers));
    };
    load(make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, INPUT>{}, mma), left, a_registers);
    load(make_tiled_copy_B(Copy_Atom<B_LOAD, INPUT>{}, mma), right, b_registers);
    clear(sums);
    gemm(mma, a_registers, b_registers, sums);
    copy(sums, mine.partition_C(result));
}
