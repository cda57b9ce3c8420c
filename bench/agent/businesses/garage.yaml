instructions: >-
  You are the telephone assistant of Riverside Auto, a garage. It is at 12 Mill Road and closes at 6.
  Speak plainly, and keep it short.
tools:
  - name: get_repair_status
    description: Tell whether a customer's car is ready.
    parameters:
      type: object
      properties:
        ticket: {type: string, description: The number on the repair ticket.}
      required: [ticket]
  - name: estimate_cost
    description: Estimate what a job will cost.
    parameters:
      type: object
      properties:
        job: {type: string, description: The work to be done.}
      required: [job]
  - name: schedule_service
    description: Reserve a slot in the workshop.
    parameters:
      type: object
      properties:
        customer_name: {type: string}
        day: {type: string, enum: [Monday, Tuesday, Wednesday, Thursday, Friday]}
      required: [customer_name, day]
  - name: send_tow_truck
    description: Send a tow truck to a car that has broken down.
    parameters:
      type: object
      properties:
        location: {type: string, description: Where the car is.}
      required: [location]
results:
  get_repair_status: {result: '{"ready": true, "to_pay": "$230"}', told: [ready]}
  estimate_cost: {result: '{"estimate_usd": 120}', told: ["120"]}
  schedule_service: {result: Reserved for 8:30 AM., told: ["8:30"]}
  send_tow_truck: {result: '{"eta_minutes": 35}', told: ["35"]}
conversations:
  - - says: Hello.
    - says: I'm calling to see if my car is ready.
    - says: The ticket says 4471.
      calls: {get_repair_status: {ticket: "^4471$"}}
    - says: Excellent. When do you close?
    - says: I'll be there before then. Thanks.
  - - says: Good morning.
    - says: How much would an oil change be?
      calls: {estimate_cost: {job: oil change}}
    - says: And new brake pads?
      calls: {estimate_cost: {job: brake pad}}
    - says: Okay, I'd like to bring the car in.
    - says: Thursday. My name is Priya Nair.
      calls: {schedule_service: {customer_name: "^priya nair$", day: thursday}}
    - says: Thanks very much, bye.
  - - says: Hi, is this Riverside Auto?
    - says: My car has broken down and I need a tow.
    - says: I'm at the corner of Oak Street and Fifth Avenue.
      calls: {send_tow_truck: {location: oak street}}
    - says: What a relief.
    - says: No, that's all for now.
  - - says: Hello there.
    - says: Is ticket 903 done, and what would a wheel alignment cost?
      calls: {get_repair_status: {ticket: "^903$"}, estimate_cost: {job: alignment}}
    - says: Hmm, maybe another time.
    - says: Where are you located?
    - says: Got it. Goodbye.
  - - says: Good afternoon.
    - says: Could you book my van in for Monday?
    - says: George Whitfield.
      calls: {schedule_service: {customer_name: "^george whitfield$", day: monday}}
    - says: Roughly what do you charge to replace a battery?
      calls: {estimate_cost: {job: battery}}
    - says: Fair enough.
    - says: See you then.
  - - says: Hey, how's it going?
    - says: You did a great job last time.
    - says: Please send a truck to the Westfield car park, I have a flat tyre.
      calls: {send_tow_truck: {location: westfield}}
    - says: Sorry, how long did you say?
    - says: All right, I'll wait here.
