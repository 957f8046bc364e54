"""`trilemma serve`. Workers in `front/` move the bytes, and one dispatcher in `dispatch/` makes every decision."""
