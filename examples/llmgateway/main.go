// Llmgateway limits a simulated streaming model per organisation: requests a minute, tokens a minute, concurrent
// requests and a monthly quota. docs/meter-llm-tokens.md explains it.
//
// It runs on an embedded server, or on the server in REDIS_URL, which any number of instances may share.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sluicetest"
)

func main() {
	address := flag.String("listen", "127.0.0.1:8080", "the address to serve on")
	flag.Parse()
	log.Fatal(serveGateway(*address))
}

func serveGateway(address string) error {
	url, hint := os.Getenv("REDIS_URL"), ""
	if url == "" {
		embedded, err := sluicetest.Start()
		if err != nil {
			return err
		}
		defer embedded.Close()
		url = embedded.URL()
		hint = "; manage plans with REDIS_URL=" + url
	}
	options, err := redis.ParseURL(url)
	if err != nil {
		return errors.New("REDIS_URL is not like redis://host:6379") // the parser's own error may quote a password
	}
	client := loader.New(redis.NewClient(options))
	defer client.Close()

	handler, err := newGateway(client, func() { time.Sleep(20 * time.Millisecond) })
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	fmt.Printf("listening on http://%s%s\n", listener.Addr(), hint)
	return (&http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}).Serve(listener)
}
