"""Operations with no fused kernel on split arrays: functions on blocks, and redistributions."""
