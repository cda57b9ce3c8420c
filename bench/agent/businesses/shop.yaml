instructions: >-
  You answer the telephone for Northwind Outdoor, an online shop for camping gear.
  Delivery is free, and anything can be returned within 30 days. Keep your answers short and friendly.
tools:
  - name: get_order_status
    description: Find out where an order is and when it will arrive.
    parameters:
      type: object
      properties:
        order_number: {type: integer, description: The number of the order.}
      required: [order_number]
  - name: cancel_order
    description: Cancel an order that has not been shipped.
    parameters:
      type: object
      properties:
        order_number: {type: integer, description: The number of the order.}
        reason: {type: string, description: Why the customer is cancelling.}
      required: [order_number]
  - name: check_stock
    description: Check whether a product is in stock.
    parameters:
      type: object
      properties:
        product: {type: string}
      required: [product]
  - name: transfer_to_human
    description: Put the customer through to a member of staff.
    parameters: {type: object, properties: {}}
results:
  get_order_status: {result: '{"status": "shipped", "arrives": "Friday"}', told: [friday]}
  cancel_order: {result: 'Cancelled. A refund of $42 is on its way.', told: [cancel]}
  check_stock: {result: '{"in_stock": true, "quantity": 7}', told: [in stock, available, "7", seven]}
  transfer_to_human: {result: Transferring now., told: [transfer, connect, through]}
conversations:
  - - says: Hello.
    - says: Where's order 73?
      calls: {get_order_status: {order_number: "^73$"}}
    - says: Oh good. Do you have sleeping bags in stock?
      calls: {check_stock: {product: sleeping bag}}
    - says: Brilliant, thanks a lot.
  - - says: Hi, good evening.
    - says: I want to cancel my order.
    - says: It's number 5518.
      calls: {cancel_order: {order_number: "^5518$"}}
    - says: Thank you, that was easy.
    - says: Bye now.
  - - says: Hello there.
    - says: What's your returns policy?
    - says: And how much is delivery?
    - says: Have you got any head torches left?
      calls: {check_stock: {product: torch}}
    - says: Can I speak to a real person, please?
      calls: {transfer_to_human: {}}
  - - says: Good morning!
    - says: My package still hasn't arrived.
    - says: Let me look. The order number is 20941.
      calls: {get_order_status: {order_number: "^20941$"}}
    - says: That's too late for my trip. Please cancel it.
      calls: {cancel_order: {order_number: "^20941$"}}
    - says: All right then.
  - - says: Hi.
    - says: Who am I speaking with?
    - says: Is the Alpine tent available, and can you tell me when order 812 will come?
      calls: {check_stock: {product: alpine}, get_order_status: {order_number: "^812$"}}
    - says: I love your products, by the way.
    - says: No, don't cancel anything. I was only asking.
    - says: Have a nice day.
  - - says: Hello, can you hear me?
    - says: I'd like to know if something is in stock.
    - says: The camping stove.
      calls: {check_stock: {product: stove}}
    - says: What about gas canisters?
      calls: {check_stock: {product: canister}}
    - says: Okay. I also need to check on an order.
    - says: I can't find the number. Just put me through to someone.
      calls: {transfer_to_human: {}}
