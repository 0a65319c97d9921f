package double

import (
	"os/exec"
	"testing"
)

func TestChild(t *testing.T) {
	output, err := exec.Command("expr", "2", "*", "21").Output()
	if err != nil || string(output) != "42\n" {
		t.Fatal(string(output), err)
	}
}
