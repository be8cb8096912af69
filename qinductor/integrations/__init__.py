"""Front ends for other programs. Each only translates its inputs into public calls."""
