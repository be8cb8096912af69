"""Dynamic VRAM, which only the tests in the real ComfyUI turn on."""
