package waitroom_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sluicetest"
	"github.com/sluice/sluice/waitroom"
)

func Example() {
	server, err := sluicetest.Start()
	if err != nil {
		panic(err)
	}
	defer server.Close()
	ctx := context.Background()

	room, err := waitroom.New(server.Client, "tickets", waitroom.Config{Capacity: 1})
	if err != nil {
		panic(err)
	}
	join := func(visitor string) {
		ticket, err := room.Join(ctx, visitor)
		fmt.Println(visitor, ticket.State, ticket.Position, err)
	}
	join("ada")
	join("bo")
	join("cy")
	if err := room.Leave(ctx, "ada"); err != nil {
		panic(err)
	}
	join("cy")
	join("bo")
	// Output:
	// ada admitted 0 <nil>
	// bo waiting 1 <nil>
	// cy waiting 2 <nil>
	// cy waiting 1 <nil>
	// bo admitted 0 <nil>
}

func ExampleMiddleware() {
	client := loader.New(redis.NewClient(&redis.Options{}))
	room, err := waitroom.New(client, "tickets", waitroom.Config{Capacity: 500, Rate: 200})
	if err != nil {
		log.Fatal(err)
	}
	guard, err := waitroom.Middleware(room, waitroom.Options{
		Secrets: [][]byte{[]byte(os.Getenv("ROOM_SECRET"))},
		Bypass:  waitroom.Paths("/healthz", "/thanks"),
	})
	if err != nil {
		log.Fatal(err)
	}
	shop := http.NewServeMux()
	shop.HandleFunc("POST /checkout", func(w http.ResponseWriter, r *http.Request) {
		if err := waitroom.Leave(w, r); err != nil {
			log.Print(err) // the slot is then freed when the session ends
		}
		http.Redirect(w, r, "/thanks", http.StatusSeeOther)
	})
	log.Fatal(http.ListenAndServe(":8080", guard(shop)))
}
