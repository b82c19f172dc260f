import { Controller, Get, Param, ParseUUIDPipe, Post, UseGuards } from '@nestjs/common';
import { ApiBearerAuth, ApiOperation, ApiResponse } from '@nestjs/swagger';
import { Idempotent } from 'nestjs-idempotency-keys';
import { ApiKeyGuard, MerchantId } from '../merchants/api-key.guard.js';
import { StrictBody } from '../strict-body.js';
import { CreatePayment } from './create-payment.dto.js';
import { PaymentFlow } from './payment-flow.js';
import { Payment } from './payment.entity.js';
import { PaymentsService } from './payments.service.js';

@Controller('payments')
@UseGuards(ApiKeyGuard)
@ApiBearerAuth()
export class PaymentsController {
  constructor(
    private readonly payments: PaymentsService,
    private readonly flow: PaymentFlow,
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
  create(@MerchantId() merchantId: string, @StrictBody() body: CreatePayment): Promise<Payment> {
    return this.flow.pay(merchantId, body);
  }

  @Get(':id')
  @ApiOperation({ summary: 'Look a payment up' })
  @ApiResponse({ status: 200, type: Payment })
  get(@MerchantId() merchantId: string, @Param('id', ParseUUIDPipe) id: string): Promise<Payment> {
    return this.payments.get({ id, merchantId });
  }
}
