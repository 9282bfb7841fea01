"""The endings by which a picture's file is known."""

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
FOREIGN_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".exr", ".dcm", ".dicom"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
)
"""Picture formats that Pillow cannot read."""
