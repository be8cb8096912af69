"""The ComfyUI nodes. ComfyUI itself is imported only when one of them runs."""
