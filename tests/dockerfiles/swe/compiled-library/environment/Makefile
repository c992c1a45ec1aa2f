answer: answer.c
	$(CC) -o $@ $<
