"""Light fields stored as directories of views, packed images, arrays and posed views."""
