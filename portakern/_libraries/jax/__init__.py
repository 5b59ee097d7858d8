"""The adapter for JAX arrays."""

import jax

from portakern._libraries.versions import require_supported

require_supported(jax)
