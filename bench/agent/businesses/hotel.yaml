instructions: >-
  You work at the front desk of the Harbour View Hotel, and guests call you on the telephone.
  Breakfast is served from 7 to 10, and check-out is at 11. Be polite and brief.
tools:
  - name: order_room_service
    description: Send food or drink to a guest's room.
    parameters:
      type: object
      properties:
        room: {type: string, description: The room number.}
        item: {type: string, description: What the guest wants.}
      required: [room, item]
  - name: set_wake_up_call
    description: Schedule a wake-up call.
    parameters:
      type: object
      properties:
        room: {type: string, description: The room number.}
        time: {type: string, description: When to call.}
      required: [room, time]
  - name: get_room_rate
    description: Look up the nightly rate for a type of room.
    parameters:
      type: object
      properties:
        room_type: {type: string, enum: [single, double, suite]}
      required: [room_type]
  - name: get_weather
    description: Get today's weather forecast for the area.
    parameters: {type: object, properties: {}}
results:
  order_room_service: {result: '{"ordered": true, "minutes": 25}', told: ["25"]}
  set_wake_up_call: {result: '{"status": "scheduled"}', told: [scheduled, set]}
  get_room_rate: {result: '{"rate_usd": 140}', told: ["140"]}
  get_weather: {result: 'Showers, 14 degrees.', told: [shower]}
conversations:
  - - says: Good evening.
    - says: I'd like a wake-up call, please.
    - says: Room 214, at 6:30 in the morning.
      calls: {set_wake_up_call: {room: "^214$", time: "6:30"}}
    - says: When is breakfast?
    - says: Lovely. Good night.
  - - says: Hello.
    - says: How much is a double room per night?
      calls: {get_room_rate: {room_type: double}}
    - says: And a suite?
      calls: {get_room_rate: {room_type: suite}}
    - says: I'll talk it over with my wife.
    - says: Thank you for your time.
  - - says: Hi, is that reception?
    - says: Could you send up a club sandwich?
    - says: I'm in 508.
      calls: {order_room_service: {room: "^508$", item: sandwich}}
    - says: Is it going to rain today?
      calls: {get_weather: {}}
    - says: Oh, that's a pity.
    - says: No, nothing else, thanks.
  - - says: Good morning.
    - says: This is room 117. Please bring a pot of coffee, and tell me what the weather will be like.
      calls: {order_room_service: {room: "^117$", item: coffee}, get_weather: {}}
    - says: What time do I have to check out?
    - says: Can you wake me at 7 AM tomorrow?
      calls: {set_wake_up_call: {room: "^117$", time: "7"}}
    - says: You've been very kind.
  - - says: Hello there, how are you?
    - says: What are your room rates?
    - says: Just a single.
      calls: {get_room_rate: {room_type: single}}
    - says: That sounds reasonable.
    - says: Goodbye.
  - - says: Hi.
    - says: I'm really enjoying my stay.
    - says: I'd like to order something to eat.
    - says: A margherita pizza, to room 342.
      calls: {order_room_service: {room: "^342$", item: pizza}}
    - says: What's the forecast for this afternoon?
      calls: {get_weather: {}}
    - says: Great, cheers.
