"""Turn a public function into plans: one for each signature, made once and kept."""
