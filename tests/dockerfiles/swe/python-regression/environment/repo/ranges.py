def inclusive(low, high):
    return list(range(low, high))
