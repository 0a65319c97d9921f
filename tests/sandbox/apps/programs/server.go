// An HTTP server on the given address, which answers with the file "page" and the request's path.
// It reads the file anew for one request in 100.
package main

import (
	"log"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
)

var cached = read()

func read() string {
	page, err := os.ReadFile("page")
	if err != nil {
		log.Fatal(err)
	}
	return string(page)
}

func answer(w http.ResponseWriter, r *http.Request) {
	page := cached
	if strings.HasSuffix(r.URL.Path, "/0") {
		page = read()
	}
	page += r.URL.Path
	w.Header().Set("Content-Length", strconv.Itoa(len(page)))
	w.Write([]byte(page))
}

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	go func() { log.Fatal(http.ListenAndServe(os.Args[1], http.HandlerFunc(answer))) }()
	<-stop
}
