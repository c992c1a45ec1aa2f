from ranges import inclusive

assert inclusive(1, 2) == [1, 2]
