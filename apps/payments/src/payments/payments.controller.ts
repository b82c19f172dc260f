import {
  Controller,
  Get,
  HttpStatus,
  Param,
  ParseUUIDPipe,
  Post,
  Res,
  UseGuards,
} from '@nestjs/common';
import { ApiBearerAuth, ApiOperation, ApiResponse } from '@nestjs/swagger';
import type { Response } from 'express';
import { IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import { ApiKeyGuard, MerchantId } from '../merchants/api-key.guard.js';
import { SimulatedProcessor } from '../processor/simulated-processor.js';
import { StrictBody } from '../strict-body.js';
import { CreatePayment } from './create-payment.dto.js';
import { Payment } from './payment.entity.js';
import { PaymentsService } from './payments.service.js';

@Controller('payments')
@UseGuards(ApiKeyGuard)
@ApiBearerAuth()
export class PaymentsController {
  constructor(
    private readonly payments: PaymentsService,
    private readonly processor: SimulatedProcessor,
    private readonly idempotency: IdempotencyService,
  ) {}

  @Post()
  @Idempotent()
  @ApiOperation({ summary: 'Charge a card' })
  @ApiResponse({ status: 201, type: Payment, description: 'The card was charged' })
  @ApiResponse({ status: 402, type: Payment, description: 'The payment was declined or canceled' })
  @ApiResponse({
    status: 502,
    description: 'The processor did not answer: retry with the same key',
  })
  async create(
    @MerchantId() merchantId: string,
    @StrictBody() body: CreatePayment,
    @Res({ passthrough: true }) response: Response,
  ): Promise<Payment> {
    // Each step commits by itself. A retry skips those that have, and gets their results.
    const order = await this.idempotency.step('order', () => this.payments.open(merchantId, body));
    const charge = await this.idempotency.step('charge', ({ key }) =>
      this.processor.charge(key, { ...body, paymentId: order.id }),
    );
    const payment = await this.payments.record(order, charge); // commits with the answer

    // Throwing would undo the record of the decline.
    if (charge.status !== 'succeeded') response.status(HttpStatus.PAYMENT_REQUIRED);
    return payment;
  }

  @Get(':id')
  @ApiOperation({ summary: 'Look a payment up' })
  @ApiResponse({ status: 200, type: Payment })
  get(@MerchantId() merchantId: string, @Param('id', ParseUUIDPipe) id: string): Promise<Payment> {
    return this.payments.get({ id, merchantId });
  }
}
