import { Controller, HttpStatus, Param, ParseUUIDPipe, Post, Res, UseGuards } from '@nestjs/common';
import { ApiBearerAuth, ApiOperation, ApiResponse } from '@nestjs/swagger';
import type { Response } from 'express';
import { IdempotencyService, Idempotent } from 'nestjs-idempotency-keys';
import { ApiKeyGuard, MerchantId } from '../merchants/api-key.guard.js';
import { SimulatedProcessor } from '../processor/simulated-processor.js';
import { StrictBody } from '../strict-body.js';
import { CreateRefund } from './create-refund.dto.js';
import { Refund } from './refund.entity.js';
import { RefundsService } from './refunds.service.js';

@Controller('payments/:id/refunds')
@UseGuards(ApiKeyGuard)
@ApiBearerAuth()
export class RefundsController {
  constructor(
    private readonly refunds: RefundsService,
    private readonly processor: SimulatedProcessor,
    private readonly idempotency: IdempotencyService,
  ) {}

  @Post()
  @Idempotent()
  @ApiOperation({ summary: 'Refund all or part of a payment' })
  @ApiResponse({ status: 201, type: Refund, description: 'The amount was refunded' })
  @ApiResponse({ status: 402, type: Refund, description: 'The refund was declined or canceled' })
  async create(
    @MerchantId() merchantId: string,
    @Param('id', ParseUUIDPipe) id: string,
    @StrictBody() { amount }: CreateRefund,
    @Res({ passthrough: true }) response: Response,
  ): Promise<Refund> {
    // The payment's row is locked in the first step only, and is free while the processor works.
    const reservation = await this.idempotency.step('reserve', () =>
      this.refunds.reserve({ id, merchantId }, amount),
    );
    const payout = await this.idempotency.step('refund', ({ key }) =>
      this.processor.refund(key, { chargeId: reservation.chargeId, amount }),
    );
    const refund = await this.refunds.record(reservation, payout);

    if (payout.status !== 'succeeded') response.status(HttpStatus.PAYMENT_REQUIRED);
    return refund;
  }
}
