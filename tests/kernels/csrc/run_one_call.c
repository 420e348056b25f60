// Runs one call whose tensors lie in a file, for builds that only an emulator can run.
//
// The file starts with words: op, field count, then (value, is an offset into the file) pairs.
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "calls.h"

int main(int count, char **arguments) {
    if (count != 3 || strcmp(splitserve_isa_name(0), arguments[1]) != 0) return 1;
    int file = open(arguments[2], O_RDWR);
    off_t size = lseek(file, 0, SEEK_END);
    int64_t *words = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (words == MAP_FAILED) return 2;
    int64_t fields[64];
    for (int64_t i = 0; i < words[1]; i++)
        fields[i] = words[2 + 2 * i] + (words[3 + 2 * i] ? (int64_t)words : 0);
    splitserve_run(0, 2, &(call){words[0], fields}, 1);
    return 0;
}
