"""A stand-in for ComfyUI, with only what qinductor's nodes touch.

The names and the order of arguments are those of ComfyUI 0.33. The code behind them is our own, and as
simple as the tests allow. ``tests/support/comfyui_nodes.py`` runs the nodes in the real one.
"""
