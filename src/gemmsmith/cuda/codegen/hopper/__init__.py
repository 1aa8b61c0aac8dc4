"""The warp-specialised pipeline: TMA feeds `wgmma` through a ring of stages."""
