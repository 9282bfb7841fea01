"""The endings by which a picture's file is known."""

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
DICOM_SUFFIXES = (".dcm", ".dicom")
"""A DICOM file may have any other name too."""
FOREIGN_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".exr"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
)
"""Picture formats that cannot be read."""
