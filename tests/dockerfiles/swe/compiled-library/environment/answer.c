int puts(const char *);

int main(void) { return puts("42") < 0; }
