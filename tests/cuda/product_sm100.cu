// Small tcgen05 products written with CuTe, which makes the descriptors and knows the layouts of
// tensor memory by itself. A block, or a pair, multiplies A by the transpose of B.
#include <cute/tensor.hpp>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm100_tma.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

using namespace cute;
using namespace cute::UMMA;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr auto K_MAJOR = Major::K, MN_MAJOR = Major::MN;
constexpr int THREADS = 128, SCALES_OF_A = 256, SCALES_OF_B = 384;  // the last two are columns

template <class Atom, class A, class B, int M, int N, Major a, Major b, ScaleIn sign = ScaleIn::One>
using Float8 = MMA_Traits<
    Atom, A, B, float, C<M>, C<N>, integral_constant<Major, a>, integral_constant<Major, b>,
    integral_constant<ScaleIn, ScaleIn::One>, integral_constant<ScaleIn, sign>>;

struct Storage {
    alignas(1024) uint8_t a[32768], b[32768], a_scales[2048], b_scales[4096];
    uint64_t loaded, multiplied;
    uint32_t columns;
};

extern __shared__ Storage shared[];

template <class T, int LINES, int K>
__device__ auto matrix(const void* start) {
    return make_tensor(make_gmem_ptr<T>(start), Shape<Int<LINES>, Int<K>>{}, LayoutRight{});
}

template <class Source, class Target>
__device__ void copy_elements(Source const& source, Target const& target) {
    if constexpr (sizeof_bits_v<typename Source::value_type> < 8) {
        copy_elements(recast<uint8_t>(source), recast<uint8_t>(target));
    } else {
#pragma unroll 1
        for (int i = threadIdx.x; i < size(source); i += THREADS) target(i) = source(i);
    }
}

// `scales` has a row for each line, with one scale for each block of K.
template <int BLOCK, class Target>
__device__ void stage_scales(const uint8_t* scales, Target const& target) {
    constexpr int step = size<0, 1>(typename Target::layout_type{});
    constexpr int blocks = step * size<2>(typename Target::layout_type{}) / BLOCK;
#pragma unroll 1
    for (int i = threadIdx.x; i < size<0, 0>(target) * blocks; i += THREADS) {
        int k = i % blocks * BLOCK;
        target(make_coord(i / blocks, k % step), 0, k / step).storage = scales[i];
    }
}

template <class Copy, class Fragment, class Staged>
__device__ auto scales_in_tensor_memory(Staged const& staged, uint32_t address) {
    auto scales = make_tensor<Fragment>(shape(staged));
    scales.data() = address;
    auto source = make_tensor(staged.data(), filter_zeros(staged.layout()));
    auto target = make_tensor(scales.data(), filter_zeros(scales.layout()));
    auto copier = make_utccp_copy(Copy{}, target);
    auto all = copier.get_slice(0);
    auto descriptors = get_utccp_smem_desc_tensor<Copy>(all.partition_S(source));
    if (elect_one_sync()) copy(copier, descriptors, all.partition_D(target));
    return scales;
}

__device__ void synchronise() {
    asm volatile("tcgen05.fence::before_thread_sync;");
    cluster_sync();
    asm volatile("tcgen05.fence::after_thread_sync;");
}

// Each BLOCK of K has a scale, unless that is 0. With BY_TMA, `a` and `b` are tensor maps.
template <class Atom, class ALayout, class BLayout, class Load, int K, int BLOCK, bool BY_TMA>
__device__ void multiply_tile(
    const void* a, const void* b, const uint8_t* a_scales, const uint8_t* b_scales, void* c
) {
    auto mma = make_tiled_mma(MMA_Atom<Atom>{});
    using Mma = decltype(mma);
    using A = typename Mma::ValTypeA;
    using B = typename Mma::ValTypeB;
    using Sum = typename Mma::ValTypeC;
    constexpr int M = decltype(tile_size<0>(mma))::value, N = decltype(tile_size<1>(mma))::value;
    constexpr int blocks = size(typename Mma::AtomThrID{});
    const int side = block_rank_in_cluster() % blocks, warp = threadIdx.x / 32;

    auto mine = mma.get_slice(side);
    auto a_shape = partition_shape_A(mma, Shape<Int<M>, Int<K>>{});
    auto b_shape = partition_shape_B(mma, Shape<Int<N>, Int<K>>{});
    auto left = make_tensor(make_smem_ptr<A>(shared->a), tile_to_mma_shape(ALayout{}, a_shape));
    auto right = make_tensor(make_smem_ptr<B>(shared->b), tile_to_mma_shape(BLayout{}, b_shape));
    auto result = mine.partition_C(
        make_tensor(make_gmem_ptr<Sum>(c), Shape<Int<M>, Int<N>>{}, LayoutRight{})
    );

    conditional_t<blocks == 2, TMEM::Allocator2Sm, TMEM::Allocator1Sm> allocator;
    if (warp == 0) allocator.allocate(512, &shared->columns);
    if (threadIdx.x == 0) {
        Barrier::init(&shared->loaded, 1);
        Barrier::init(&shared->multiplied, 1);
    }
    synchronise();

    if constexpr (!BY_TMA) {
        copy_elements(mine.partition_A(matrix<A, M, K>(a)), left);
        copy_elements(mine.partition_B(matrix<B, N, K>(b)), right);
    } else if (threadIdx.x == 0) {
        auto hint = uint64_t(TMA::CacheHintSm100::EVICT_NORMAL);
        auto* loaded = &shared->loaded;
        if (side == 0) Barrier::arrive_and_expect_tx(loaded, (M + N) * K * sizeof(A));
        SM100_TMA_2SM_LOAD_3D::copy(a, loaded, hint, shared->a, 0, side * M / 2, 0);
        if (block_rank_in_cluster() < 2) {  // the first of two pairs loads B for both
            SM100_TMA_2SM_LOAD_MULTICAST_3D::copy(
                b, loaded, 0b101 << side, hint, shared->b, 0, side * N / 2, 0
            );
        }
    }

    auto sums = mine.make_fragment_C(result);
    sums.data() = shared->columns;
    auto multiply = [&](auto const& with_scales) {
        if constexpr (BY_TMA) Barrier::wait(&shared->loaded, 0);
        auto a_descriptors = mine.make_fragment_A(left);
        auto b_descriptors = mine.make_fragment_B(right);
#pragma unroll
        for (int k = 0; k < size<2>(left); ++k) {
            mma.accumulate_ = k ? ScaleOut::One : ScaleOut::Zero;
            gemm(with_scales(k), a_descriptors(_, _, k), b_descriptors(_, _, k), sums);
        }
        if constexpr (blocks == 2) {
            auto pair = 0b11 << block_rank_in_cluster();
            cutlass::arch::umma_arrive_multicast_2x1SM(&shared->multiplied, pair);
        } else {
            cutlass::arch::umma_arrive(&shared->multiplied);
        }
    };
    auto multiplies = [&] {
        cutlass::arch::fence_view_async_shared();
        synchronise();
        return side == 0 && warp == 0;
    };

    if constexpr (BLOCK == 0) {
        if (multiplies()) multiply([&](int) { return mma; });
    } else {
        using Scales = cutlass::detail::Sm1xxBlockScaledConfig<BLOCK>;
        using Scale = typename Mma::ValTypeSFA;
        using Copy = conditional_t<
            blocks == 2, SM100_UTCCP_4x32dp128bit_2cta, SM100_UTCCP_4x32dp128bit_1cta>;
        auto tile = Shape<Int<M>, Int<N>, Int<K>>{};
        auto a_staged = make_tensor(
            make_smem_ptr<Scale>(shared->a_scales), Scales::deduce_smem_layoutSFA(mma, tile)
        );
        auto b_staged = make_tensor(
            make_smem_ptr<Scale>(shared->b_scales), Scales::deduce_smem_layoutSFB(mma, tile)
        );
        stage_scales<BLOCK>(a_scales + side * 128 * K / BLOCK, a_staged);
        stage_scales<BLOCK>(b_scales, b_staged);
        if (multiplies()) {
            auto of_a = scales_in_tensor_memory<Copy, typename Mma::FrgTypeSFA>(
                a_staged, shared->columns + SCALES_OF_A
            );
            auto of_b = scales_in_tensor_memory<Copy, typename Mma::FrgTypeSFB>(
                b_staged, shared->columns + SCALES_OF_B
            );
            multiply([&](int k) { return mma.with(mma.accumulate_, of_a(_, _, k), of_b(_, _, k)); });
        }
    }

    Barrier::wait(&shared->multiplied, 0);
    asm volatile("tcgen05.fence::after_thread_sync;");
    auto loader = make_tmem_copy(Load{}, sums);
    auto own = loader.get_slice(threadIdx.x);
    auto values = make_tensor<Sum>(shape(own.partition_D(result)));
    copy(loader, own.partition_S(sums), values);
    cutlass::arch::fence_view_async_tmem_load();
    copy(values, own.partition_D(result));

    synchronise();
    if (warp == 0) {
        allocator.release_allocation_lock();
        allocator.free(shared->columns, 512);
    }
}
