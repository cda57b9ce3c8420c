instructions: >-
  You are the receptionist of Maple Street Dental, and you are on the telephone with a patient.
  The clinic is open from Monday to Friday, 9 to 5. Answer in one or two short sentences.
tools:
  - name: get_price
    description: Get the price of a dental treatment.
    parameters:
      type: object
      properties:
        treatment: {type: string, description: "The treatment, such as a cleaning or a filling."}
      required: [treatment]
  - name: check_availability
    description: List the free appointment times on a day.
    parameters:
      type: object
      properties:
        day: {type: string, description: The day of the week.}
      required: [day]
  - name: book_appointment
    description: Book an appointment for a patient.
    parameters:
      type: object
      properties:
        name: {type: string, description: The patient's full name.}
        time: {type: string, description: The day and time of the appointment.}
      required: [name, time]
results:
  get_price: {result: '{"price": "$85"}', told: ["85"]}
  check_availability: {result: '{"free": ["10:30 AM", "2 PM"]}', told: ["10:30"]}
  book_appointment: {result: '{"status": "booked", "confirmation": "K72"}', told: [booked, confirmed, scheduled]}
conversations:
  - - says: Hello.
    - says: How much does a cleaning cost?
      calls: {get_price: {treatment: clean}}
    - says: I would like to book an appointment.
    - says: My name is Maria Lopez, and Tuesday at 2 PM would suit me.
      calls: {book_appointment: {name: maria lopez, time: "2|14"}}
    - says: Great, thank you so much.
  - - says: Hi there, good morning.
    - says: How much is a cleaning, and is anything free on Thursday?
      calls: {get_price: {treatment: clean}, check_availability: {day: thursday}}
    - says: I'll take the 10:30 one.
    - says: It's Daniel Okafor.
      calls: {book_appointment: {name: daniel okafor, time: "10:30"}}
    - says: Perfect. Goodbye.
  - - says: Good afternoon.
    - says: Are you open on Saturdays?
    - says: Do you have any openings on Monday?
      calls: {check_availability: {day: monday}}
    - says: What about Wednesday?
      calls: {check_availability: {day: wednesday}}
    - says: Hmm, let me think about it.
    - says: Thanks anyway, bye.
  - - says: Hello, is this the dentist?
    - says: I'm a bit nervous about dentists, to be honest.
    - says: What do you charge for a root canal?
      calls: {get_price: {treatment: root canal}}
    - says: And for a crown?
      calls: {get_price: {treatment: crown}}
    - says: Okay, that's not too bad.
    - says: Please book me in for Friday at 10:30. The name is Helen Park.
      calls: {book_appointment: {name: helen park, time: "10:30"}}
    - says: No, that's everything.
  - - says: Hi.
    - says: Can I make an appointment for my son?
    - says: His name is Tom Becker.
    - says: Wednesday at three in the afternoon.
      calls: {book_appointment: {name: tom becker, time: "3|three|15"}}
    - says: Does he need to bring anything?
    - says: Wonderful, thanks for your help.
  - - says: Hey, how are you doing?
    - says: I wanted to ask about your prices.
    - says: Teeth whitening.
      calls: {get_price: {treatment: whitening}}
    - says: Sorry, could you say that again?
    - says: Could I come in some time on Friday?
      calls: {check_availability: {day: friday}}
    - says: I'll call you back later.
