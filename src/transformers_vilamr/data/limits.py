"""How large an input may be. The limits on one image or clip are in `media`."""

# In all of a row's text fields together.
MAX_CHARACTERS = 1_000_000
MAX_MEDIA_PER_ROW = 256
# Of lists and objects in one row.
MAX_NESTING = 32
# A compressed file may unpack to this many times its size, plus the allowance. Real tables reach 5 to 30.
MAX_INFLATION = 100
INFLATION_ALLOWANCE = 64_000_000
