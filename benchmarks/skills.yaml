bring:
  - Go to the place where the object is, and take it.
  - Then go to the place where it belongs, and put it down.
