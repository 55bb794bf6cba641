/* A periodic halo as it is written by hand: faces packed in loops, one axis after another. */
#include <mpi.h>

/* Copies the box of `count` cells at `start` into a buffer, or out of it. */
static void copy_box(double **fields, int field_count, const int *padded, const int *start,
                     const int *count, double *buffer, int packing) {
    for (int f = 0; f < field_count; f++)
        for (int i = 0; i < count[0]; i++)
            for (int j = 0; j < count[1]; j++, buffer += count[2]) {
                double *row = fields[f] + start[2] +
                              ((long)(start[0] + i) * padded[1] + start[1] + j) * padded[2];
                for (int k = 0; k < count[2]; k++) {
                    if (packing) buffer[k] = row[k];
                    else row[k] = buffer[k];
                }
            }
}

/* `peers` has the low and the high neighbour of each axis. `buffers` has room for four faces. */
void exchange(double **fields, int field_count, int cells, int width, const int *peers,
              double *buffers, int times) {
    int side = cells + 2 * width, padded[3] = {side, side, side};
    while (times--)
        for (int axis = 0; axis < 3; axis++) {
            int start[3], count[3];
            for (int a = 0; a < 3; a++) {
                start[a] = a < axis ? 0 : width;
                count[a] = a < axis ? side : a == axis ? width : cells;
            }
            int size = field_count * count[0] * count[1] * count[2];
            double *out = buffers, *in = buffers + 2 * size;
            MPI_Request requests[4];
            for (int high = 0; high < 2; high++)
                MPI_Irecv(in + high * size, size, MPI_DOUBLE, peers[2 * axis + high], !high,
                          MPI_COMM_WORLD, requests + high);
            for (int high = 0; high < 2; high++) {
                start[axis] = high ? cells : width;
                copy_box(fields, field_count, padded, start, count, out + high * size, 1);
                MPI_Isend(out + high * size, size, MPI_DOUBLE, peers[2 * axis + high], high,
                          MPI_COMM_WORLD, requests + 2 + high);
            }
            MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
            for (int high = 0; high < 2; high++) {
                start[axis] = high ? cells + width : 0;
                copy_box(fields, field_count, padded, start, count, in + high * size, 0);
            }
        }
}
