import { Body, Controller, Post } from '@nestjs/common';
import { InjectRepository } from '@nestjs/typeorm';
import { IdempotencyService, Idempotent, Resumable } from 'nestjs-idempotency-keys';
import { Repository } from 'typeorm';
import { Charge } from './charge.entity.js';

/** In a variable, since the three apps' compilers disagree on how to import it. */
const STRIPE: string = 'stripe';

@Controller()
export class OrdersController {
  constructor(
    @InjectRepository(Charge) private readonly charges: Repository<Charge>,
    private readonly idempotency: IdempotencyService,
  ) {}

  /** Lets Stripe's errors through, so that each version of Nest answers them in its own way. */
  @Post('orders')
  @Idempotent()
  @Resumable('order')
  async order(@Body('amount') amount: number) {
    const loaded = await import(STRIPE);
    const stripe = new (loaded.default ?? loaded)(
      'sk_test_mock',
      JSON.parse(process.env.STRIPE_CONFIG!),
    );
    await this.idempotency.step('order', () => this.charges.save({ amount }), {
      undo: ({ id }) => this.charges.delete(id),
    });
    const intent = await this.idempotency.step<{ id: string }>('charge', ({ key }) =>
      stripe.paymentIntents.create({ amount, currency: 'eur' }, { idempotencyKey: key }),
    );
    return intent.id;
  }
}
