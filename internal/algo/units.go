package algo

// Cost is a number of whole requests: a cost, a limit or a count.
type Cost int64

// Level is an amount of use, in millionths of a request.
type Level int64

// Level converts whole requests.
func (c Cost) Level() Level { return Level(c) * Request }

// Requests returns the whole requests in a level, rounded toward zero.
func (l Level) Requests() Cost { return Cost(l / Request) }

// Float returns the level in requests, with its fraction.
func (l Level) Float() float64 { return float64(l) / float64(Request) }
