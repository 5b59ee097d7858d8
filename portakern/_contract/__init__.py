"""What a back end is given and what it must do. Back ends import only this package.

The front end checks a request and lowers it to a record of `calls`. A back end
prepares once for the record's *form*, then runs every call of that form: see `backend`.

Every record obeys these rules:

* An array has the axes that its field declares, in native byte order. Its strides
  and alignment are arbitrary, and it may be read-only.
* All arrays belong to one library and one device, and no axis is empty: empty
  calls go to the portable back end.
* Shapes and dtypes are checked. The *values* of index arrays, which are int32 or
  int64, are not, because that could stall a device: kernels guard them.
* An ``out`` is a place the result may be written to. It overlaps neither itself nor
  an input, except that a RoPE destination may be exactly its own input. A back end
  that uses it returns that very object; if it returns another, the front end copies.
* ``seq_major`` says that the caller holds ``(batch, seq, heads, dim)`` arrays,
  so new results should be laid out that way in memory (see `allocate`).
"""

from portakern._threads import get_num_threads as get_num_threads
from portakern._threads import openmp_threads as openmp_threads
