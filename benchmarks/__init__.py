"""The measurements. Without this file, any installed package of this name would hide them."""
